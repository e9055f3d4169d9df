//! Recognising what arrived in place of a checkpoint.

/// What a file that starts with these bytes most likely is.
pub(crate) fn diagnose(start: &[u8]) -> Option<&'static str> {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    let is_text = start.len() >= 8 && !start.contains(&0);
    Some(match start {
        [] => "it is empty, so the download probably failed",
        _ if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; run `git lfs pull` for the file"
        }
        _ if is_text && text.starts_with(b"<") => "it is a web page, probably an error or a sign-in form",
        _ if is_text && text.starts_with(b"{") => "it is JSON text, perhaps a server's error message",
        _ if is_text && str::from_utf8(start).is_ok() => "it is text",
        [b'P', b'K', 3, 4, ..] => "it is a zip file, such as a PyTorch checkpoint",
        [0x80, 2, 0x8a, 10, ..] => "it is a PyTorch file in the form from before version 1.6",
        _ if start.starts_with(&crate::archive::MAGIC) => "it is a weightpack archive",
        [b'G', b'G', b'U', b'F', ..] => "it is a GGUF file",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "it is a Zstandard file",
        [0x04, 0x22, 0x4d, 0x18, ..] => "it is an LZ4 file",
        [0x1f, 0x8b, 8, ..] => "it is a gzip file",
        _ if start.iter().take(64).all(|&byte| byte == 0) => {
            "it starts with zeros, so it was probably never fully written"
        }
        _ => return None,
    })
}
