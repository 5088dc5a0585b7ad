# Any image with Node.js 20 or later, npm and git will do. Add the tools that your projects need.
ARG BASE=docker.io/library/node:22-bookworm
FROM $BASE
RUN npm install --global --prefix /usr/local --no-audit --no-fund --cache /tmp/npm \
    opencode-ai@1.19.5 && rm -r /tmp/npm
COPY opencode.json /etc/opencode/opencode.json
# No plugins, updates or list of models from the network.
ENV OPENCODE_PURE=1 OPENCODE_DISABLE_AUTOUPDATE=1 OPENCODE_DISABLE_MODELS_FETCH=1
