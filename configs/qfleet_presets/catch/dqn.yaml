# Catch from a stack of 4 frames, until 99% are caught
extends: dqn
env: {id: qfleet/Catch-v0, kwargs: {observation: pixels}, stack: 4}
steps: 100_000
stop: {return: 0.98}
