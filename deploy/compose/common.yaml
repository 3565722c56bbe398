# What the other files here extend.
services:
  confined:
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    init: true
    pull_policy: never  # `make images` builds them
    stop_grace_period: 1m
    logging:
      driver: local

  coordinator:
    extends: confined
    image: epsilo-coordinator
    restart: unless-stopped
    environment:
      EPSILO_CONSOLE: 0.0.0.0:8480

  registry:
    extends: confined
    image: epsilo-registry
    restart: unless-stopped
    environment:
      EPSILO_CONSOLE: 0.0.0.0:8481
