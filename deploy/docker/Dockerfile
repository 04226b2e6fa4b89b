# From the root of the repository: docker build --file deploy/docker/Dockerfile --tag spillgate .

FROM rust:1.95-slim-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path crates/spillgate-cli --root /installed

FROM debian:bookworm-slim
# For TLS to Redis and to an upstream.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/LICENSE-* /usr/share/doc/spillgate/
COPY --from=build /installed/bin/spillgate /usr/local/bin/
RUN install --directory --owner 10001 --group 10001 --mode 700 /var/lib/spillgate

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# On this address the server does not start without SPILLGATE_TOKEN.
ENV SPILLGATE_LISTEN=0.0.0.0:8080
# `docker stop` kills after 10 s, and the state is saved after the drain.
ENV SPILLGATE_DRAIN_TIMEOUT=7s
ENV STATE_DIRECTORY=/var/lib/spillgate
VOLUME /var/lib/spillgate
EXPOSE 8080

ENTRYPOINT ["/usr/local/bin/spillgate"]
CMD ["serve"]
