//! A port's certificate, and whom it takes certificates from.

use std::error::Error;
use std::sync::Arc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

/// All are PEM. A kubelet has no certificate, so HTTP verifies one only if it is given.
pub fn acceptor(
    certificates: &[u8],
    key: &[u8],
    client_authorities: Option<&[u8]>,
    is_grpc: bool,
) -> Result<TlsAcceptor, Box<dyn Error>> {
    #[allow(deprecated, reason = "the other provider takes minutes more to build at each install")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let verifier = match client_authorities {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(pem) => {
            let mut roots = RootCertStore::empty();
            for authority in CertificateDer::pem_slice_iter(pem) {
                roots.add(authority?)?;
            }
            let builder =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            if is_grpc { builder } else { builder.allow_unauthenticated() }.build()?
        }
    };
    let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<_, _>>()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?;
    if is_grpc {
        config.alpn_protocols = vec![b"h2".to_vec()];
    }
    Ok(Arc::new(config).into())
}
