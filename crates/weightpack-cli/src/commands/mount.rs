//! `mount`: a packed folder as its original files, until a signal stops it.

use weightpack::Result;

use crate::arguments::Mount;

#[cfg(all(feature = "mount", target_os = "linux"))]
pub fn run(Mount { packed, folder, base, accept, follow_links, common }: &Mount) -> Result<()> {
    use crate::console::{Console, interrupted, printable, warn};

    let console = Console(common);
    let (mount, _) = console.watch("checking", |options| {
        weightpack::Mount::new(
            packed,
            folder,
            &base.apply(options)?.accept(accept).follow_links(*follow_links),
        )
    })?;
    mount.warnings().iter().for_each(warn);
    console.summary(
        || serde_json::json!({ "folder": folder.to_string_lossy(), "warnings": mount.warnings() }),
        || format!("{}: mounted; Ctrl-C unmounts it", printable(folder.display())),
    )?;
    mount.serve_until(interrupted)
}

#[cfg(not(all(feature = "mount", target_os = "linux")))]
pub fn run(_: &Mount) -> Result<()> {
    let cause = if cfg!(target_os = "linux") {
        "this build lacks the `mount` feature; install weightpack with its default features"
    } else {
        "mounting needs FUSE on Linux; here, use `weightpack run` or `weightpack decompress`"
    };
    Err(weightpack::Error::new(weightpack::ErrorKind::BadArgument, cause))
}
