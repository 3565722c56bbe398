name: epsilo-coordinator

services:
  coordinator:
    extends: {file: common.yaml, service: coordinator}
    command: [coordinator, serve, --listen, "[::]:8443"]
    environment:
      EPSILO_CONSOLE_URL:
    ports: ["${PORT:-8443}:8443", "127.0.0.1:8480:8480"]
    volumes:
      - state:/state
      - ${BACKUPS:?a folder on other storage, which user 10001 owns}:/backup

volumes:
  state:
    name: epsilo-coordinator
    external: true  # so that `down --volumes` cannot delete the certificate authority
