# Any image with a shell, sort and cmp will do.
ARG BASE=docker.io/library/busybox:stable
FROM $BASE
COPY check.sh /checker/check.sh
CMD ["sh", "/checker/check.sh"]
