//! A reply with several ranges of a file, as `multipart/byteranges`.

use reqwest::header::CONTENT_TYPE;
use reqwest::{Response, StatusCode};

use super::http::{parse_content_range, version};
use super::reply::{Body, Version};
use super::retry::header;
use super::scan::Piece;

pub(super) struct ByteRanges {
    /// It has no size, which each part states.
    pub(super) version: Version,
    pub(super) body: Body,
    pub(super) boundary: String,
}

impl ByteRanges {
    /// `None` for any other reply. A server may answer with the whole file, or with one range.
    pub(super) fn of(response: Response) -> Option<Self> {
        let mut fields = header(response.headers(), CONTENT_TYPE)?.split(';').map(str::trim);
        let is_multipart = fields.next()?.eq_ignore_ascii_case("multipart/byteranges");
        let boundary = fields.find_map(|field| field.strip_prefix("boundary="))?.trim_matches('"').to_owned();
        if response.status() != StatusCode::PARTIAL_CONTENT || !is_multipart {
            return None;
        }
        let (version, len) = (version(response.headers(), None), response.content_length());
        Some(Self { version, boundary, body: Body::of(response, len) })
    }
}

fn take_line<'a>(text: &mut &'a [u8]) -> Option<&'a str> {
    let line = text.split_off(..=text.iter().position(|&byte| byte == b'\n')?)?;
    str::from_utf8(line).ok().map(str::trim_end)
}

/// The parts of a whole body. Gives `None` if it is malformed, or not of a file of this size.
pub(super) fn parse(mut body: &[u8], boundary: &str, size: u64) -> Option<Vec<Piece>> {
    let delimiter = format!("--{boundary}");
    while take_line(&mut body)? != delimiter {}
    let mut pieces = Vec::new();
    loop {
        let mut stated = None;
        while let Some((name, value)) = take_line(&mut body)?.split_once(':') {
            if name.eq_ignore_ascii_case("content-range") {
                stated = parse_content_range(value.trim());
            }
        }
        let (range, _) = stated.filter(|(_, stated_size)| *stated_size == Some(size))?;
        let bytes = body.split_off(..usize::try_from(range.end - range.start).ok()?)?;
        pieces.push(Piece { start: range.start, bytes: bytes.to_vec() });
        body = body.strip_prefix(b"\r\n")?.strip_prefix(delimiter.as_bytes())?;
        if body.starts_with(b"--") {
            return Some(pieces);
        }
        take_line(&mut body)?;
    }
}

/// Whether any bytes parse as a body with the boundary `B`. It panics if a part is not in them, or not in the file.
#[cfg(any(test, fuzzing))]
pub fn check_byte_ranges(body: &[u8]) -> bool {
    const SIZE: u64 = 99;
    let Some(pieces) = parse(body, "B", SIZE) else { return false };
    for Piece { start, bytes } in pieces {
        assert!(start + bytes.len() as u64 <= SIZE);
        assert!(body.windows(bytes.len()).any(|window| window == bytes));
    }
    true
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::samples::Rng;

    use super::*;

    const BODY: &[u8] =
        b"\r\n--B\r\nContent-Type: a/b\r\nContent-Range: bytes 2-8/99\r\n\r\n\r\n--B--\r\n--B\r\n\
                          content-range: bytes 98-98/99\r\n\r\nz\r\n--B--\r\n";

    #[test]
    fn a_part_may_spell_the_boundary() {
        let pieces = parse(BODY, "B", 99).unwrap();
        let found = Vec::from_iter(pieces.iter().map(|piece| (piece.start, &piece.bytes[..])));
        assert_eq!(found, [(2, &b"\r\n--B--"[..]), (98, b"z")]);
        assert!(parse(BODY, "B", 100).is_none());
    }

    #[test]
    fn damage_gives_no_piece_outside_the_file() {
        let mut rng = Rng(1);
        let mut refused = 0;
        for _ in 0..20_000 {
            let mut body = BODY.to_vec();
            for _ in 0..=rng.below(3) {
                let (at, byte) = (rng.below(body.len()), BODY[rng.below(BODY.len())]);
                body.splice(at..at + rng.below(2), std::iter::repeat_n(byte, [0, 1, 1, 25][rng.below(4)]));
            }
            refused += usize::from(!check_byte_ranges(&body));
        }
        assert!((10_000..20_000).contains(&refused), "{refused}");
    }
}
