# The demo, on http://127.0.0.1:8000. docs/deployment.md describes the overlays in deploy/.
name: qlstm

services:
  qlstm:
    build: .
    image: qlstm
    pull_policy: build
    environment:
      QLSTM_DEMO: ${QLSTM_DEMO:-1}
      QLSTM_API_KEY: ${QLSTM_API_KEY:-}
      QLSTM_WORKERS: ${QLSTM_WORKERS:-}
      # Safe only while the port is published on loopback: set a key before you change that.
      QLSTM_ALLOW_ANONYMOUS: "1"
      QLSTM_ALLOWED_HOSTS: qlstm
    ports:
      - 127.0.0.1:${QLSTM_PORT:-8000}:8000
    volumes:
      - models:/models
      - state:/state
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    # A stop may wait 300 seconds for calls, 30 for accepted work and 10 to save.
    stop_grace_period: 360s

volumes:
  models:
  state:
