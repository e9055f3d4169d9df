//! `compress --in-place` and `decompress --in-place`.

use weightpack::{Error, ErrorKind, Report, Result};

use super::files::summarise;
use crate::arguments::{Codec, Compress, Decompress};
use crate::console::Console;
use crate::units::{count, percent, size};

pub fn compress(arguments: &Compress) -> Result<()> {
    let Compress { source, force, accept, modes, codec, retention, device, common, .. } = arguments;
    if matches!(codec, Codec::Hct) || retention.is_some() {
        let cause = "HCT is lossy, and cannot be written in place, since the exact weights would be gone";
        return Err(Error::new(ErrorKind::BadArgument, cause));
    }
    let console = Console(common);
    let (report, time) = console.watch("compressing", |options| {
        let options = modes.apply(options)?.codec((*codec).try_into()?);
        weightpack::compress_in_place(source, &options.force(*force).accept(accept).device(*device))
    })?;
    summarise(&console, &report, time, Some(source), &packed(&report))
}

pub fn decompress(arguments: &Decompress) -> Result<()> {
    let Decompress { source, force, accept, base, device, hct, common, .. } = arguments;
    let console = Console(common);
    let (report, time) = console.watch("decompressing", |options| {
        let options = hct.apply(base.apply(options)?);
        weightpack::decompress_in_place(source, &options.force(*force).accept(accept).device(*device))
    })?;
    summarise(&console, &report, time, Some(source), &restored(&report))
}

pub(super) fn packed(&Report { files, bytes, stored_bytes, .. }: &Report) -> String {
    if files == 0 {
        return "nothing left to pack".into();
    }
    format!(
        "{}, {} -> {} ({})",
        count(files, "file"),
        size(bytes),
        size(stored_bytes),
        percent(stored_bytes, bytes)
    )
}

pub(super) fn restored(&Report { files, bytes, stored_bytes, .. }: &Report) -> String {
    if files == 0 {
        return "nothing left to restore".into();
    }
    format!("{}, {} -> {}", count(files, "file"), size(stored_bytes), size(bytes))
}
