"""Reads a run's Prometheus endpoint."""

import urllib.request


def fetch_text(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()
