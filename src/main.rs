mod api;
mod cli;
mod cluster;
mod model;
mod operator;
mod postgres;
mod storage;
mod worker;

fn main() -> std::process::ExitCode {
    // Fails only if a provider is installed already.
    #[allow(deprecated, reason = "ring is our one provider, though it has no post-quantum key exchange")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    cli::main()
}
