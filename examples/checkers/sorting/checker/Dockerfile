# Any image with a shell and the POSIX utilities will do.
ARG BASE=docker.io/library/busybox:stable
FROM $BASE
COPY check.sh /checker/check.sh
CMD ["sh", "/checker/check.sh"]
