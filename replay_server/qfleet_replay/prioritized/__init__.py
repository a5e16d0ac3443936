"""Prioritized experience replay (Schaul et al., 2016, arXiv:1511.05952), in shards."""
