# Our own Tinker-compatible server, started for the length of the command. It is free.
kind: local
