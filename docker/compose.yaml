# From `python3 write_compose.py --honest 4 --malicious 2 > compose.yaml`.
name: fedcouple-6

x-node: &node
  image: fedcouple
  pull_policy: never
  user: ${FEDCOUPLE_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# A client starts only once the server is up, and gives up on one that has gone, so `up` always ends.
x-client: &client
  <<: *node
  depends_on:
    server: {condition: service_healthy}

services:
  # Makes the credentials on the first start. It is root because new volumes belong to root.
  setup:
    image: fedcouple
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: ["PACKAGES=${FEDCOUPLE_PACKAGES:-}"]
    user: "0:0"
    network_mode: none
    healthcheck: {disable: true}
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /credentials/server/credentials.json || fedcouple init /credentials --clients 6 --host server
        chown -R ${FEDCOUPLE_USER:-1000:1000} /credentials
        chown ${FEDCOUPLE_USER:-1000:1000} /srv/runs
    volumes:
      - ./runs:/srv/runs
      - server:/credentials/server
      - client-0:/credentials/client-0
      - client-1:/credentials/client-1
      - client-2:/credentials/client-2
      - client-3:/credentials/client-3
      - client-4:/credentials/client-4
      - client-5:/credentials/client-5

  server:
    <<: *node
    depends_on:
      setup: {condition: service_completed_successfully}
    command: >-
      server ${FEDCOUPLE_DATA:-digits} --credentials /credentials/server --listen 0.0.0.0:9092
      --set strategy.name=${FEDCOUPLE_STRATEGY:-coupling-filter} --set federation.rounds=${FEDCOUPLE_ROUNDS:-20}
    volumes: ["server:/credentials/server:ro", "./runs:/srv/runs"]

  client-0:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-0 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 0
    volumes: ["client-0:/credentials/client-0:ro"]

  client-1:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-1 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 1
    volumes: ["client-1:/credentials/client-1:ro"]

  client-2:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-2 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 2
    volumes: ["client-2:/credentials/client-2:ro"]

  client-3:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-3 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 3
    volumes: ["client-3:/credentials/client-3:ro"]

  client-4:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-4 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 4 --malicious --set attack.start=1
    volumes: ["client-4:/credentials/client-4:ro"]

  client-5:
    <<: *client
    command: >-
      client ${FEDCOUPLE_DATA:-digits} --credentials /credentials/client-5 --server server:9092
      --patience ${FEDCOUPLE_PATIENCE:-20} --partition 5 --malicious --set attack.start=1
    volumes: ["client-5:/credentials/client-5:ro"]

volumes:
  server:
  client-0:
  client-1:
  client-2:
  client-3:
  client-4:
  client-5:
