# Any image with Node.js 22 or later, npm and git will do. Add the tools that your projects need.
ARG BASE=docker.io/library/node:22-bookworm
FROM $BASE
RUN npm install --global --prefix /usr/local --no-audit --no-fund --cache /tmp/npm \
    @agentclientprotocol/claude-agent-acp@0.117.1 && rm -r /tmp/npm
# No telemetry and no updates: the sandbox would refuse them.
ENV CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1
