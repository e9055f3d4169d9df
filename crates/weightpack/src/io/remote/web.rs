//! Files on a web server: the one that an address names, and those beside it.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::byte_ranges::ByteRanges;
use super::client::Client;
use super::file::{RemoteFile, Unvalidated};
use super::http::{self, Server};
use super::reply::{Endpoint, Reply};
use super::retry::{Attempt, Timeouts};
use crate::io::source::Opened;
use crate::workers::lock;
use crate::{Error, Result};

pub(super) struct WebFolder {
    server: Arc<Server>,
    /// The address as it was given, since a signature may cover its exact spelling.
    url: Url,
    /// The last part of its path, which is empty if it ends with a slash.
    named_file: String,
    /// A command opens a file several times. These are kept, in the order of their first opening, and each later
    /// opening looks for a change.
    unvalidated: Mutex<Vec<Arc<Kept>>>,
}

struct Kept {
    key: String,
    file: Unvalidated,
}

impl WebFolder {
    pub(super) fn open(url: Url) -> Result<Self> {
        Self::with_timeouts(url, Timeouts::default())
    }

    fn with_timeouts(url: Url, timeouts: Timeouts) -> Result<Self> {
        let last = url.path().rsplit('/').next().unwrap_or_default();
        let named_file = percent_decode_str(last).decode_utf8().map_err(Error::bad_address)?;
        let named_file = named_file.trim_matches('/').to_owned();
        let server = Server::new(url.clone(), None, Client::new(timeouts)?)?;
        Ok(Self { server, url, named_file, unvalidated: Mutex::default() })
    }

    pub(super) fn named_file(&self) -> &str {
        &self.named_file
    }

    pub(super) fn open_file(&self, key: &str) -> Result<Opened> {
        let mut url = self.url.clone();
        if key != self.named_file {
            url.path_segments_mut().expect("a web address has a path").pop().extend(key.split('/'));
        }
        let endpoint = WebFile { server: self.server.clone(), url, redirected: Mutex::default() };
        let request = || RemoteFile::request(Arc::new(endpoint));
        let kept = lock(&self.unvalidated).clone();
        if let Some(position) = kept.iter().position(|kept| kept.key == key) {
            let earlier = &kept[position].file;
            if position + 1 == kept.len() {
                earlier.check(&request()?)?;
            } else {
                // The files are of one moment if each is the same before and after those that follow it are read.
                for kept in &kept {
                    kept.file.fix_content()?;
                }
                earlier.check_content(request()?)?;
            }
            return Ok(earlier.share());
        }
        let file = request()?;
        if file.is_validated() {
            return file.open(false);
        }
        let file = file.open_unvalidated()?;
        let mut kept = lock(&self.unvalidated);
        // Another thread may have opened it meanwhile.
        if let Some(other) = kept.iter().find(|kept| kept.key == key) {
            return Ok(other.file.share());
        }
        let opened = file.share();
        kept.push(Arc::new(Kept { key: key.to_owned(), file }));
        Ok(opened)
    }
}

struct WebFile {
    server: Arc<Server>,
    url: Url,
    /// Where its redirects last led. Requests go straight there until that is refused.
    redirected: Mutex<Option<Url>>,
}

impl Endpoint for WebFile {
    fn client(&self) -> &Client {
        &self.server.client
    }

    fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply> {
        self.client().runtime()?;
        let redirected = lock(&self.redirected).clone();
        if let Some(url) = redirected {
            match self.server.get(&url, range.as_slice()) {
                Ok(response) => return Ok(http::reply(response)?),
                Err(failure) => {
                    *lock(&self.redirected) = None;
                    if !http::may_have_lapsed(&failure) {
                        return Err(failure);
                    }
                }
            }
        }
        let response = self.server.get(&self.url, range.as_slice())?;
        let target = response.url();
        if (target.origin(), target.path(), target.query())
            != (self.url.origin(), self.url.path(), self.url.query())
        {
            *lock(&self.redirected) = Some(target.clone());
        }
        Ok(http::reply(response)?)
    }

    fn get_together(&self, ranges: &[Range<u64>]) -> Attempt<Option<ByteRanges>> {
        self.client().runtime()?;
        let redirected = lock(&self.redirected).clone();
        Ok(ByteRanges::of(self.server.get(redirected.as_ref().unwrap_or(&self.url), ranges)?))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read, Write};
    use std::net::TcpListener;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_reply_that_trickles_is_given_up() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/m", listener.local_addr().unwrap()).parse().unwrap();
        thread::spawn(move || -> io::Result<()> {
            let (mut stream, _) = listener.accept()?;
            let _ = stream.read(&mut [0; 4096])?;
            stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")?;
            loop {
                stream.write_all(b"x")?;
                thread::sleep(Duration::from_millis(10));
            }
        });
        let timeouts = Timeouts {
            stall: Duration::from_millis(300),
            first_contact: Duration::ZERO,
            outage: Duration::ZERO,
        };
        let Err(error) = WebFolder::with_timeouts(url, timeouts).unwrap().open_file("m") else {
            panic!("it opened")
        };
        assert_eq!(error.kind(), ErrorKind::Io(io::ErrorKind::TimedOut));
    }
}
