"""Published results, reproduced with qfleet. Seeds and settings were fixed in advance."""
