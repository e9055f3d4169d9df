//! ONNX models that keep their tensors' values in files beside them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::folder::Folder;
use crate::error::bytes_are;
use crate::formats::{External, Storage, TensorEntry};
use crate::io::is_contained;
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

pub(super) fn has_external_data(model: &Checkpoint) -> bool {
    model.tensors().iter().any(|tensor| reference(tensor).is_some())
}

/// Opens the model of this original name with its files of data, each of which may be packed. The tensors of a file
/// that is absent stay unloadable.
pub(super) fn open(folder: &Folder, name: &Path) -> Result<Checkpoint> {
    let model = folder.checkpoint(name)?;
    let mut tensors = Vec::new();
    let mut by_file = BTreeMap::<&str, Vec<Reference<'_>>>::new();
    for tensor in model.tensors() {
        match reference(tensor) {
            Some(reference) => by_file.entry(&reference.external.file).or_default().push(reference),
            None => tensors.push(tensor.clone()),
        }
    }
    for (file, mut references) in by_file {
        if !is_contained(file) {
            let error = Error::new(
                ErrorKind::WrongFormat,
                format_args!("its values are outside its folder, in {file}"),
            );
            return Err(error.in_tensor(references[0].tensor.name()).in_file(model.name()));
        }
        let file = Path::new(file.trim_start_matches("./"));
        if !folder.has(file)? {
            tensors.extend(references.iter().map(|reference| reference.tensor.clone()));
            continue;
        }
        let store = Arc::new(folder.open_file(file)?);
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
    Checkpoint::new(model.name(), tensors, model.metadata().cloned())
}
