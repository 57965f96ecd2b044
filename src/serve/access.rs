//! Decides which requests may reach the server.
//!
//! A web page can make a browser send requests to a loopback address. They have the page's `Origin`, or after DNS
//! rebinding its `Host`, so both headers are checked there. Any other address relies on the API key.

use std::net::IpAddr;

use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::HttpOptions;
use super::error::ApiError;
use crate::error::Error;
use crate::util::http::is_valid_bearer_token;

pub struct AccessPolicy {
    is_loopback: bool,
    allowed_hosts: Vec<String>,
    /// Digests are compared, so that the time reveals neither the key nor its length.
    key_digest: Option<Vec<u8>>,
}

impl AccessPolicy {
    pub fn new(HttpOptions { address, api_key, allowed_hosts, .. }: &HttpOptions) -> Result<Self, Error> {
        let is_loopback = address.ip().to_canonical().is_loopback();
        Error::ensure(is_loopback || api_key.is_some(), || {
            format!(
                "{} is not a loopback address, so the server needs an API key; set RRMAJ_API_KEY or `api_key_file`",
                address.ip()
            )
        })?;
        Error::ensure(
            api_key.as_deref().is_none_or(|key| !key.is_empty() && is_valid_bearer_token(key)),
            || {
                "the API key must be one or more visible ASCII characters; change RRMAJ_API_KEY or `api_key_file`".into()
            },
        )?;
        for host in allowed_hosts {
            Error::ensure(host.parse::<Authority>().is_ok_and(|authority| authority.host() == host), || {
                format!("`allow_host` must be a host name without a scheme or a port, got {host:?}")
            })?;
        }
        let key_digest = api_key.as_ref().map(|key| Sha256::digest(key).to_vec());
        Ok(Self { is_loopback, allowed_hosts: allowed_hosts.clone(), key_digest })
    }

    /// Returns the request's origin if its pages may read the response.
    pub fn check_source(&self, headers: &HeaderMap) -> Result<Option<HeaderValue>, ApiError> {
        let is_allowed_host = |value: &HeaderValue| {
            Authority::try_from(value.as_bytes())
                .is_ok_and(|authority| self.is_allowed_name(authority.host()))
        };
        let is_allowed_origin = |value: &HeaderValue| {
            Uri::try_from(value.as_bytes())
                .is_ok_and(|uri| uri.host().is_some_and(|host| self.is_allowed_name(host)))
        };
        let has_allowed_origin = headers.get_all(header::ORIGIN).iter().all(is_allowed_origin);
        if self.is_loopback
            && !(has_allowed_origin && headers.get_all(header::HOST).iter().all(is_allowed_host))
        {
            let message =
                "the Host or Origin header names another host; start the server with --allow-host NAME";
            return Err(ApiError::new(StatusCode::FORBIDDEN, message).with_code("host_not_allowed"));
        }
        Ok(headers.get(header::ORIGIN).filter(|_| has_allowed_origin).cloned())
    }

    pub fn check_api_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(expected_digest) = &self.key_digest else { return Ok(()) };
        let credentials =
            headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let is_valid = credentials.is_some_and(|(scheme, key)| {
            scheme.eq_ignore_ascii_case("bearer")
                && Sha256::digest(key.trim())[..].ct_eq(expected_digest).into()
        });
        if is_valid {
            return Ok(());
        }
        let message = "the API key is missing or incorrect; send it as \"Authorization: Bearer KEY\"";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).with_code("invalid_api_key"))
    }

    fn is_allowed_name(&self, host: &str) -> bool {
        let mut names = self.allowed_hosts.iter().map(String::as_str).chain(["localhost"]);
        names.any(|name| name.eq_ignore_ascii_case(host))
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_address_accepts_any_host_but_shares_responses_only_with_allowed_origins() {
        let options =
            HttpOptions { address: ([0; 4], 0).into(), api_key: Some("k".into()), ..HttpOptions::default() };
        let check_origin = |origin| {
            let headers = [(header::HOST, "node7.example"), (header::ORIGIN, origin)];
            let headers =
                HeaderMap::from_iter(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
            AccessPolicy::new(&options).unwrap().check_source(&headers).unwrap().is_some()
        };
        assert_eq!(["https://page.example", "http://[::1]:3000"].map(check_origin), [false, true]);
    }
}
