"""The learner: runs an updater on a device, alone or in a data-parallel group."""
