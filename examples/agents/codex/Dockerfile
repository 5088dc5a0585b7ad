# Any image with Node.js 22.15 or later, npm and git will do. Add the tools that your projects need.
ARG BASE=docker.io/library/node:22-bookworm
FROM $BASE
RUN npm install --global --prefix /usr/local --no-audit --no-fund --cache /tmp/npm \
    @agentclientprotocol/codex-acp@2.14.1 && rm -r /tmp/npm
COPY config.toml /etc/codex/config.toml
# Codex's own sandbox needs namespaces, which Pinfold's does not let it make.
ENV INITIAL_AGENT_MODE=agent-full-access NO_BROWSER=1
