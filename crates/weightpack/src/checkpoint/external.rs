//! ONNX models that keep their tensors' values in files beside them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::Folder;
use crate::error::{InFile, bytes_are};
use crate::formats::store::Store;
use crate::formats::{External, Storage, TensorEntry, check_total_len};
use crate::io::{is_contained, without_dots};
use crate::{Checkpoint, Error, ErrorKind, Result, Tensor};

/// A tensor of the model, with what its file says of its values.
struct Reference<'a> {
    tensor: &'a Tensor,
    shape: &'a [u64],
    external: &'a External,
}

fn reference(tensor: &Tensor) -> Option<Reference<'_>> {
    let Storage::Unloadable(unloadable) = &tensor.entry.storage else { return None };
    Some(Reference { tensor, shape: &unloadable.shape, external: unloadable.external()? })
}

pub(crate) fn has_external_data(model: &Checkpoint) -> bool {
    model.tensors().iter().any(|tensor| reference(tensor).is_some())
}

/// Opens the model of this original name with its files of data, each of which may be packed. The tensors of a file
/// that is absent stay unloadable.
pub(super) fn open(folder: &Folder, name: &Path) -> Result<Checkpoint> {
    let model = folder.checkpoint(name)?;
    if !has_external_data(&model) {
        return Ok(model);
    }
    let mut tensors = Vec::new();
    let mut files_len: u64 = model.stores().map(Store::len).sum();
    let mut by_file = BTreeMap::<PathBuf, Vec<Reference<'_>>>::new();
    for tensor in model.tensors() {
        match reference(tensor) {
            Some(reference) => {
                by_file.entry(without_dots(Path::new(&reference.external.file))).or_default().push(reference)
            }
            None => tensors.push(tensor.clone()),
        }
    }
    for (file, mut references) in by_file {
        if !is_contained(&file.to_string_lossy()) {
            let error = Error::new(
                ErrorKind::WrongFormat,
                format_args!("its values are outside its folder, in {}", file.display()),
            );
            return Err(error.in_tensor(references[0].tensor.name()).in_file(model.name()));
        }
        if !folder.has(&file)? {
            tensors.extend(references.iter().map(|reference| reference.tensor.clone()));
            continue;
        }
        let store = Arc::new(folder.open_file(&file)?);
        files_len += store.len();
        references.sort_by_key(|reference| reference.external.range.start);
        for Reference { tensor, shape, external } in references {
            if external.range.end > store.len() {
                let error = Error::truncated(format_args!(
                    "at least {}",
                    bytes_are(external.range.end - store.len())
                ));
                return Err(error.in_tensor(tensor.name()).in_file(&store.name));
            }
            let entry = TensorEntry {
                name: tensor.name().to_owned(),
                dtype: external.dtype,
                shape: shape.to_vec(),
                storage: Storage::Content,
                range: external.range.clone(),
            };
            tensors.push(Tensor { store: store.clone(), entry: Arc::new(entry), ..tensor.clone() });
        }
    }
    check_total_len(tensors.iter().map(|tensor| &*tensor.entry), files_len, 0).in_file(model.name())?;
    Checkpoint::new(model.name(), tensors, model.metadata().cloned())
}
