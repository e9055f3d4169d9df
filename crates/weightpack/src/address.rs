//! Telling a URL from a path, and showing either without its secrets.

use std::fmt;
use std::path::{Path, PathBuf};

/// These are recognised with one slash too, which is what Python's `pathlib` leaves of a URL.
const READABLE_SCHEMES: [&str; 6] = ["az", "gs", "hf", "http", "https", "s3"];

/// What a user gave as a source or an output: a path on this machine, or a URL.
///
/// Its [`name`](Self::name), `Display` and `Debug` forms leave out a URL's user, password and query.
///
/// ```
/// let address = weightpack::Address::new("HTTPS://me:secret@example.com/model.wpk?signature=secret");
/// assert!(address.is_remote());
/// assert_eq!(address.to_string(), "https://example.com/model.wpk");
/// ```
#[derive(Clone)]
pub struct Address {
    name: PathBuf,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Path,
    /// A path that names nothing here and has what looks like a URL's secrets, as `host/file?signature=…` does.
    MistypedUrl(PathBuf),
    Url(Url),
}

/// A URL with its secrets. It has no `Debug` form, so that they cannot be printed by accident.
#[derive(Clone)]
pub(crate) struct Url {
    /// In lower case.
    pub(crate) scheme: String,
    /// All that follows the scheme and its slashes.
    pub(crate) rest: String,
}

impl Address {
    /// Contacts nothing. Text that starts with a scheme is a URL, in any letter case and with any space around it.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let text = path.to_string_lossy();
        if let Some(url) = Url::parse(&text) {
            return Self { name: url.without_secrets().into(), kind: Kind::Url(url) };
        }
        let name = path_without_secrets(&text);
        if name != text && !could_be_meant(path) {
            return Self { name: name.into(), kind: Kind::MistypedUrl(path.to_owned()) };
        }
        Self { name: path.to_owned(), kind: Kind::Path }
    }

    /// The path, or the URL without its secrets.
    pub fn name(&self) -> &Path {
        &self.name
    }

    /// Whether it is a URL, even of a scheme that cannot be read.
    pub fn is_remote(&self) -> bool {
        self.url().is_some()
    }

    /// Whether it is in an object store, the only kind of URL that can be written to.
    pub fn is_in_store(&self) -> bool {
        self.url().is_some_and(Url::is_store)
    }

    /// A URL's scheme, in lower case.
    pub fn scheme(&self) -> Option<&str> {
        self.url().map(|url| url.scheme.as_str())
    }

    /// The last part of the name, which for a whole repository on the Hub is without its revision.
    pub fn file_name(&self) -> Option<&Path> {
        let name = self.name.to_str().unwrap_or_default();
        let repository = match name.split_once('@') {
            Some((repository, revision)) if self.scheme() == Some("hf") && is_whole_revision(revision) => {
                Some(Path::new(repository))
            }
            _ => None,
        };
        repository.unwrap_or(&self.name).file_name().map(Path::new)
    }

    /// The path, unless it is a URL, or looks like a mistyped one and names nothing here.
    pub(crate) fn path(&self) -> Option<&Path> {
        matches!(self.kind, Kind::Path).then_some(&self.name)
    }

    /// The same for a file that is yet to be made, which may have any name if its folder exists.
    pub(crate) fn new_path(&self) -> Option<&Path> {
        match &self.kind {
            Kind::MistypedUrl(path) if folder_exists(path) => Some(path),
            _ => self.path(),
        }
    }

    pub(crate) fn url(&self) -> Option<&Url> {
        match &self.kind {
            Kind::Url(url) => Some(url),
            Kind::Path | Kind::MistypedUrl(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.display().fmt(f)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Address").field(&self.name).finish()
    }
}

impl Url {
    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once(':')?;
        let scheme = scheme.to_ascii_lowercase();
        // One letter is a Windows drive.
        let is_scheme = scheme.len() > 1
            && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c));
        let is_url = if READABLE_SCHEMES.contains(&scheme.as_str()) {
            rest.starts_with(['/', '\\'])
        } else {
            is_scheme && rest.starts_with("//")
        };
        is_url.then(|| Self { scheme, rest: rest.trim_start_matches(['/', '\\']).to_owned() })
    }

    pub(crate) fn is_store(&self) -> bool {
        matches!(&*self.scheme, "az" | "gs" | "s3")
    }

    fn without_secrets(&self) -> String {
        let rest = without_user(&self.rest);
        // A key in a bucket and a file on the Hub may have these marks in their names.
        let rest = if self.is_store() || self.scheme == "hf" { &rest } else { before_query(&rest) };
        format!("{}://{}", self.scheme, before_parameters(rest))
    }
}

/// Splits what follows the `@` of an `hf://` address into the revision and the path. A revision has no slash,
/// unless it is that of a pull request or a conversion.
pub(crate) fn split_revision(text: &str) -> (&str, &str) {
    let prefix = ["refs/pr/", "refs/convert/"].into_iter().find(|prefix| text.starts_with(prefix));
    let start = prefix.map_or(0, str::len);
    match text[start..].find('/') {
        Some(slash) => (&text[..start + slash], &text[start + slash + 1..]),
        None => (text, ""),
    }
}

fn is_whole_revision(text: &str) -> bool {
    let (_, path) = split_revision(text);
    path.is_empty()
}

/// Whether the path exists, or all that looks like a secret is in the name of a folder that does.
fn could_be_meant(path: &Path) -> bool {
    let has_plain_name = path.file_name().is_some_and(|name| {
        let name = name.to_string_lossy();
        path_without_secrets(&name) == name
    });
    path.symlink_metadata().is_ok() || (has_plain_name && folder_exists(path))
}

fn folder_exists(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.as_os_str().is_empty() || folder.is_dir())
}

/// Hides the secrets of a URL that has no scheme, or has something before its scheme, such as a quotation mark.
fn path_without_secrets(text: &str) -> String {
    let start = match text.find(":/") {
        Some(colon) if colon > 1 => colon + 1,
        // The colon may be what was mistyped, as in `https//host`.
        _ => text.find('/').filter(|&slash| is_scheme_without_colon(text, slash)).unwrap_or(0),
    };
    let rest = text[start..].trim_start_matches('/');
    let prefix = &text[..text.len() - rest.len()];
    let first_part = rest.split(['/', '\\']).next().unwrap_or_default();
    let may_have_password = first_part.trim_end_matches(':').contains(':');
    let rest = if start > 0 || may_have_password { without_user(rest) } else { rest.to_owned() };
    let rest = if start > 0 { before_query(&rest) } else { &rest };
    format!("{prefix}{}", before_parameters(rest))
}

fn is_scheme_without_colon(text: &str, slash: usize) -> bool {
    let word = text[..slash].trim_matches(|c: char| !c.is_ascii_alphanumeric());
    text[slash..].starts_with("//") && READABLE_SCHEMES.iter().any(|scheme| word.eq_ignore_ascii_case(scheme))
}

/// Drops `user:password@` from the front. People leave `/`, `?`, `#` and `@` in passwords unescaped, so unless the
/// text starts with a host, all that comes before its last `@` may be one.
fn without_user(text: &str) -> String {
    let authority = text.split(['/', '\\', '?', '#']).next().unwrap_or_default();
    match text.rsplit_once('@') {
        Some((user, rest)) if user.len() < authority.len() => rest.to_owned(),
        Some(_) if is_host(authority) => text.to_owned(),
        // The `@` may as well be within the query.
        Some((user, _)) if user.contains(['?', '#']) => "***".to_owned(),
        Some((_, rest)) => format!("***@{rest}"),
        None => text.to_owned(),
    }
}

/// Whether this is a host, perhaps with a port, and cannot be the start of `user:password`.
fn is_host(authority: &str) -> bool {
    match authority.rsplit_once(':') {
        _ if authority.contains('@') => false,
        Some((host, port)) => {
            port.parse::<u16>().is_ok() && (host == "localhost" || host.contains(['.', ']']))
        }
        None => true,
    }
}

fn before_query(text: &str) -> &str {
    text.split(['?', '#']).next().unwrap_or_default()
}

/// Cuts the text at the first `name=` that follows a `?`, `&`, `;` or `#`, or an escaped `?`.
fn before_parameters(text: &str) -> &str {
    let starts_parameter = |at: usize| {
        let marks = ["?", "&", ";", "#", "%3F", "%3f"];
        let Some(rest) = marks.iter().find_map(|mark| text[at..].strip_prefix(mark)) else { return false };
        let after_name = rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_-".contains(c));
        ["=", "%3D", "%3d"].iter().any(|equals| after_name.starts_with(equals))
    };
    match text.char_indices().find(|&(at, _)| starts_parameter(at)) {
        Some((at, _)) => &text[..at],
        None => text,
    }
}
