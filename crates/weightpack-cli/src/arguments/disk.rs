//! The grammar of `cache` and `mount`.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Common;
use crate::modes::Base;

#[derive(Subcommand)]
pub enum Cache {
    /// Replace its safetensors and PyTorch files by archives, which programs under `weightpack run` open
    Compress {
        #[command(flatten)]
        models: CachedModels,
        /// Take longer for smaller archives that are still exact
        #[arg(long)]
        best: bool,
    },
    /// Put back what `cache compress` replaced
    Decompress(CachedModels),
    /// Show what each model takes, and what compressing it would save
    Info(CachedModels),
}

#[derive(Args)]
pub struct CachedModels {
    /// The models to take, such as openai/whisper-tiny [default: all]
    #[arg(value_name = "MODEL")]
    pub ids: Vec<String>,
    /// The cache [default: as huggingface_hub finds it, by HF_HUB_CACHE or HF_HOME]
    #[arg(long, value_name = "FOLDER")]
    pub cache_dir: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Mount {
    /// A packed folder, or an archive
    #[arg(value_name = "PACKED")]
    pub packed: PathBuf,
    /// Where the original files appear: a folder that is empty or does not exist
    #[arg(value_name = "FOLDER")]
    pub folder: PathBuf,
    #[command(flatten)]
    pub base: Base,
    /// Take this file as it is, though it was edited or removed after packing. May be repeated
    #[arg(long, value_name = "NAME")]
    pub accept: Vec<PathBuf>,
    /// Follow all links that leave the folder, and not only those to weights or into a hub cache
    #[arg(long)]
    pub follow_links: bool,
    #[command(flatten)]
    pub common: Common,
}
