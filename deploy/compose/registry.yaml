name: epsilo-registry

services:
  registry:
    extends: {file: common.yaml, service: registry}
    environment:
      EPSILO_INVITATION: /run/secrets/invitation
      EPSILO_MAX_EPSILON: ${EPSILO_MAX_EPSILON:?the most that any patient may ever spend}
      EPSILO_DELTA:
      EPSILO_PROXY:
    secrets: [invitation]
    ports: ["127.0.0.1:8481:8481"]
    volumes:
      - state:/state
      - ${RECORDS:?the folder of exported records}:/data:ro
      - ${BACKUPS:?a folder on other storage, which user 10001 owns}:/backup

secrets:
  invitation:
    file: ${INVITATION:?the file that the coordinator sent}

volumes:
  state:
    name: epsilo-registry
    external: true  # so that `down --volumes` cannot delete the ledger
