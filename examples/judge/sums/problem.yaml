name: Running sums
limits:
  time_limit: 0.5
  memory: 64
  output: 1
