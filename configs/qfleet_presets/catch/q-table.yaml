# Catch from its state index, until 99% are caught
extends: q-table
env: {id: qfleet/Catch-v0}
steps: 200_000
stop: {return: 0.98}
