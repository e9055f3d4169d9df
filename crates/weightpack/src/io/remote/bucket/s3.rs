//! Where an S3 bucket is, by the variables and files that AWS's own tools read.

use std::sync::Arc;

use ini::{Ini, ParseOption};
use object_store::ClientOptions;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use reqsign_aws_core::SharedConfig;
use reqwest::header::{HeaderMap, HeaderValue, IF_NONE_MATCH};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::aws_credentials::{self, Credentials};
use super::transport::{Transport, failure, is_word};
use super::{Connection, Service, check_endpoint, no_retries};
use crate::io::remote::client::Client;
use crate::io::remote::variable;
use crate::{Error, ErrorKind, Result};

pub(super) struct Settings {
    builder: AmazonS3Builder,
    /// The region to try first.
    pub(super) region: String,
    lacks_credentials: bool,
}

fn bad_setting(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause)
}

/// The certificates in `AWS_CA_BUNDLE`.
pub(super) fn extra_authorities() -> Result<Vec<CertificateDer<'static>>> {
    let Some(path) = variable("AWS_CA_BUNDLE") else { return Ok(Vec::new()) };
    let certificates = CertificateDer::pem_file_iter(&path).and_then(Iterator::collect);
    certificates.map_err(|error| bad_setting(format_args!("AWS_CA_BUNDLE, {path}, cannot be read: {error}")))
}

/// One of AWS's two shared files. It is empty if it cannot be read.
fn shared_file(path_variable: &str, default: &str) -> Ini {
    let path = variable(path_variable).unwrap_or_else(|| default.to_owned());
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let options = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        enabled_indented_mutiline_value: true,
        ..ParseOption::default()
    };
    Ini::load_from_file_opt(&*shellexpand::tilde_with_context(&path, home), options).unwrap_or_default()
}

/// The `endpoint_url` that is nested under `s3` in a `services` section.
fn endpoint_of_services(config: &Ini, services: &str) -> Option<String> {
    let nested = config.get_from(Some(format!("services {services}")), "s3")?;
    let mut settings = nested.lines().filter_map(|line| line.split_once('='));
    settings.find(|(name, _)| name.trim() == "endpoint_url").map(|(_, url)| url.trim().to_owned())
}

impl Settings {
    pub(super) fn find(bucket: &str, client: &Client) -> Result<Self> {
        let context = aws_credentials::context(client, None);
        let profile = client.wait(client.timeouts.stall, SharedConfig::new().load(&context));
        let profile = profile.map_err(|failure| failure.error)?.map_err(bad_setting)?;
        let config = shared_file("AWS_CONFIG_FILE", "~/.aws/config");
        let name = profile.name();
        // A mistyped profile would otherwise act as the machine's role.
        if name != "default"
            && config.section(Some(format!("profile {name}"))).is_none()
            && shared_file("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").section(Some(name)).is_none()
        {
            return Err(bad_setting(format_args!("AWS_PROFILE is {name}, and there is no such profile")));
        }
        let region = profile.region().unwrap_or("us-east-1").to_owned();
        if !is_word(&region.replace('_', "-")) {
            return Err(bad_setting("AWS_REGION, or the profile's region, is malformed"));
        }

        let mut builder = AmazonS3Builder::new().with_bucket_name(bucket).with_retry(no_retries());
        // A single deletion needs no checksum, on whose kind servers disagree.
        builder = builder.with_disable_bulk_delete(true);
        for (name, value) in aws_credentials::variables() {
            if let Ok(key) = name.to_ascii_lowercase().parse() {
                builder = builder.with_config(key, value);
            }
        }
        let of_services = || endpoint_of_services(&config, profile.get("services")?);
        let endpoint = (builder.get_config_value(&AmazonS3ConfigKey::S3Endpoint))
            .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint))
            .or_else(of_services)
            .or_else(|| profile.endpoint_url().map(str::to_owned));
        if let Some(endpoint) = endpoint {
            check_endpoint(&endpoint, "AWS_ENDPOINT_URL, or the profile's endpoint_url,")?;
            builder = builder.with_endpoint(endpoint);
        }

        let skip = builder.get_config_value(&AmazonS3ConfigKey::SkipSignature).unwrap_or_default();
        if matches!(&*skip.to_ascii_lowercase(), "1" | "true" | "on" | "yes" | "y") {
            return Ok(Self {
                builder: builder.with_credentials(Credentials::none()),
                region,
                lacks_credentials: false,
            });
        }
        let credentials = Credentials::find(client, &region)?;
        let lacks_credentials = credentials.is_none();
        let builder = builder
            .with_skip_signature(lacks_credentials)
            .with_credentials(credentials.unwrap_or_else(Credentials::none));
        Ok(Self { builder, region, lacks_credentials })
    }

    pub(super) fn connect(&self, region: &str, transport: &Transport) -> Result<Connection> {
        let builder = self.builder.clone().with_region(region).with_http_connector(transport.clone());
        let build = |builder: AmazonS3Builder| match builder.build() {
            Ok(store) => Ok(Arc::new(store) as Arc<dyn Service>),
            Err(error) => Err(failure(error).error),
        };
        let if_absent = HeaderMap::from_iter([(IF_NONE_MATCH, HeaderValue::from_static("*"))]);
        let exclusive =
            builder.clone().with_client_options(ClientOptions::new().with_default_headers(if_absent));
        Ok(Connection {
            service: build(builder)?,
            exclusive: Some(build(exclusive)?),
            container: None,
            region: Some(region.to_owned()),
            lacks_credentials: self
                .lacks_credentials
                .then_some("the AWS_* variables, a profile or the machine's role"),
        })
    }
}
