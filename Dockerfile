FROM rust:1.95-bookworm AS build
WORKDIR /tailrace
COPY . .
RUN cargo build --release --locked && e2e/tools/image-root target/release/tailrace /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/tailrace"]
