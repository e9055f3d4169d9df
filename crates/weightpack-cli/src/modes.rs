//! The flags that choose how small an archive is, and which base model it is coded against.

use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};
use weightpack::{Checkpoint, Loss, Options, Result};

#[derive(Args)]
pub struct Base {
    /// The model that differences are from: a file, folder or address, packed or plain
    #[arg(long, value_name = "MODEL")]
    pub base: Option<PathBuf>,
}

impl Base {
    pub fn apply(&self, options: Options) -> Result<Options> {
        match &self.base {
            Some(base) => Ok(options.base(Checkpoint::open_base(base)?)),
            None => Ok(options),
        }
    }
}

#[derive(Args)]
pub struct Modes {
    /// Take longer for a smaller archive that is still exact
    #[arg(long)]
    pub best: bool,
    #[command(flatten)]
    pub base: Base,
    /// Lossy: round large matrices to B bits for each weight, from 3 to 8
    #[arg(long, value_name = "B")]
    pub bits: Option<f64>,
}

impl Modes {
    pub fn apply(&self, options: Options) -> Result<Options> {
        let mut options = self.base.apply(options.best(self.best))?;
        if let Some(bits) = self.bits {
            options = options.bits(bits);
        }
        Ok(options)
    }
}

pub fn loss_json(loss: Loss) -> Value {
    json!({
        "bits": loss.bits,
        "bytes": loss.bytes,
        "stored_bytes": loss.stored_bytes,
        "weights": loss.weights,
        "relative_error": loss.relative_error,
    })
}
