# A coordinator and two registries with generated reports, reachable from this machine alone.
name: epsilo-trial

x-prepared: &prepared
  depends_on:
    setup: {condition: service_completed_successfully}

services:
  setup:
    extends: {file: common.yaml, service: confined}
    image: epsilo-coordinator
    entrypoint: [sh, /trial.sh]
    healthcheck: {disable: true}
    volumes: ["./trial.sh:/trial.sh:ro", "trial:/state"]

  coordinator:
    <<: *prepared
    extends: {file: common.yaml, service: coordinator}
    environment: {EPSILO_HOME: /state/coordinator}
    ports: ["127.0.0.1:8480:8480"]
    volumes: ["trial:/state"]

  utah:
    <<: *prepared
    extends: {file: common.yaml, service: registry}
    environment: {EPSILO_HOME: /state/utah, EPSILO_INVITATION: /state/utah.invite}
    ports: ["127.0.0.1:8481:8481"]
    volumes: ["trial:/state"]

  iowa:
    <<: *prepared
    extends: {file: common.yaml, service: registry}
    environment: {EPSILO_HOME: /state/iowa, EPSILO_INVITATION: /state/iowa.invite}
    ports: ["127.0.0.1:8482:8481"]
    volumes: ["trial:/state"]

volumes:
  trial:
