# Any image with Node.js 20 or later, npm and git will do. Add the tools that your projects need.
ARG BASE=docker.io/library/node:22-bookworm
FROM $BASE
RUN npm install --global --prefix /usr/local --no-audit --no-fund --cache /tmp/npm \
    @google/gemini-cli@0.72.0 && rm -r /tmp/npm
COPY settings.json /etc/gemini-cli/settings.json
# An untrusted folder gets no MCP servers, and a relaunch would keep a second Node.js in memory.
ENV GEMINI_CLI_TRUST_WORKSPACE=true GEMINI_CLI_NO_RELAUNCH=true
# With no model named, it spends a call on choosing one for each prompt.
ENV GEMINI_MODEL=pro
