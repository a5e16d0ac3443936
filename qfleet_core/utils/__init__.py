"""Small utilities that depend on nothing else in qfleet except its errors."""
