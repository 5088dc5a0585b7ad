name: Guess the number
validation: custom interactive
limits:
  time_limit: 0.3
  memory: 64
