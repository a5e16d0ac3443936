"""The speed of qfleet and of other libraries, on the same cores."""
