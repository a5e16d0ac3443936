"""The run directory, on a disk or in object storage. It holds no pickled code."""
