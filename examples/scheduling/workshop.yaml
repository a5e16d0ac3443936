extends: ppo
env:
  id: workshop:Workshop
  kwargs: {minutes_between_jobs: 5}
steps: 600_000
algorithm: {gamma: 0.9}
eval: {episodes: 200, every: 100_000}
