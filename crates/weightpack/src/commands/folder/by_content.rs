//! Finding the files of a folder whose names do not say what is to be done with them.

use super::{Plan, is_accepted};
use crate::archive::MAGIC;
use crate::commands::convert::Conversion;
use crate::commands::{onnx_data, warning};
use crate::formats::has_weight_extension;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::{Options, Result};

/// Whether it holds another file's attributes. macOS writes `._NAME` beside `NAME` in tar files and on foreign disks.
pub(super) fn is_apple_double(file: &Location) -> Result<bool> {
    let is_named_so = file.name.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"));
    Ok(is_named_so && Store::open_plain(file)?.read_start(4)? == [0, 5, 0x16, 7])
}

impl Plan {
    /// Packs the files that ONNX models keep their weights in, each by the types that the models give.
    pub(super) fn find_onnx_data(&mut self) -> Result<()> {
        let mut regions = onnx_data::DataFiles::new();
        for job in &self.jobs {
            if job.conversion == Conversion::Pack && onnx_data::may_be_model(&job.relative) {
                onnx_data::add_data_files(&mut regions, &job.relative, &Store::open_plain(&job.source)?)?;
            }
        }
        for job in &mut self.jobs {
            if let Some(found) = regions.remove(&job.relative) {
                job.conversion = Conversion::Pack;
                job.regions = found;
            }
        }
        Ok(())
    }

    /// Unpacks the archives that no manifest lists and that are not named as archives.
    ///
    /// The first release wrote no manifest, and copied a source's own archive unless it was named as weights. In what may
    /// be such a folder those are copied back, so that it is restored as it was.
    pub(super) fn find_renamed_archives(&mut self, options: &Options) -> Result<()> {
        let may_be_from_first_release = !self.folders.values().any(|folder| folder.has_manifest)
            && self.jobs.iter().any(|job| job.conversion == Conversion::Unpack);
        for job in &mut self.jobs {
            let is_listed = job.expected.is_some() || is_accepted(&job.relative, options);
            if job.conversion != Conversion::Copy
                || is_listed
                || Store::open_plain(&job.source)?.read_start(MAGIC.len() as u64)? != MAGIC
            {
                continue;
            }
            if may_be_from_first_release && !has_weight_extension(&job.relative) {
                let cause = "it is an archive that the folder may have held before packing, so it is copied; \
                             to restore it, name it alone";
                self.warnings.push(warning(&job.source.name, cause));
            } else {
                job.conversion = Conversion::Unpack;
            }
        }
        Ok(())
    }
}
