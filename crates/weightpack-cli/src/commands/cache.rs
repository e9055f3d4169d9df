//! `cache`: the Hugging Face cache, in place.

use serde_json::{Value, json};
use weightpack::cache::{HubCache, ModelUsage, Outcome};
use weightpack::{Options, Report, Result};

use super::files::summarise;
use super::in_place::{packed, restored};
use crate::arguments::{Cache, CachedModels};
use crate::console::{Console, complain, printable};
use crate::units::size;

pub fn run(command: &Cache) -> Result<u8> {
    match command {
        Cache::Compress { models, best } => {
            convert(models, "compressing", packed, |cache, options| cache.compress(&options.best(*best)))
        }
        Cache::Decompress(models) => {
            convert(models, "decompressing", restored, |cache, options| cache.decompress(&options))
        }
        Cache::Info(models) => info(models),
    }
}

fn open(models: &CachedModels) -> Result<HubCache> {
    let cache = match &models.cache_dir {
        Some(folder) => HubCache::open(folder)?,
        #[cfg(feature = "remote")]
        None => HubCache::from_environment()?,
        #[cfg(not(feature = "remote"))]
        None => {
            let cause = "this build lacks the `remote` feature, so name the cache with --cache-dir";
            return Err(weightpack::Error::new(weightpack::ErrorKind::BadArgument, cause));
        }
    };
    Ok(cache.only(&models.ids))
}

fn convert(
    models: &CachedModels,
    label: &'static str,
    describe: fn(&Report) -> String,
    call: impl FnOnce(&HubCache, Options) -> Result<Outcome>,
) -> Result<u8> {
    let cache = open(models)?;
    let console = Console(&models.common);
    let (Outcome { report, failures, .. }, time) = console.watch(label, |options| call(&cache, options))?;
    if failures.is_empty() || report.files > 0 {
        summarise(&console, &report, time, Some(cache.folder()), &describe(&report))?;
    }
    Ok(failures.iter().map(complain).max().unwrap_or(0))
}

fn info(models: &CachedModels) -> Result<u8> {
    let cache = open(models)?;
    let console = Console(&models.common);
    let (usage, _) = console.watch("sampling", |options| cache.usage(&options))?;
    let mut total = ModelUsage::default();
    total.model = "total".into();
    for model in &usage {
        total.plain_bytes += model.plain_bytes;
        total.would_save += model.would_save;
        total.packed_bytes += model.packed_bytes;
        total.original_bytes += model.original_bytes;
    }
    let json = || {
        let mut json = usage_json(&total);
        json["cache"] = cache.folder().to_string_lossy().into();
        json["models"] = usage.iter().map(model_json).collect();
        json
    };
    let text = || format!("{}\n{}", printable(cache.folder().display()), table(usage.iter().chain([&total])));
    console.answer(json, text)?;
    Ok(0)
}

fn usage_json(usage: &ModelUsage) -> Value {
    json!({
        "plain_bytes": usage.plain_bytes,
        "would_save": usage.would_save,
        "packed_bytes": usage.packed_bytes,
        "original_bytes": usage.original_bytes,
    })
}

fn model_json(usage: &ModelUsage) -> Value {
    let mut json = usage_json(usage);
    json["model"] = usage.model.clone().into();
    json
}

fn table<'a>(rows: impl Iterator<Item = &'a ModelUsage>) -> String {
    let line = |sizes: [&str; 4], name: &str| {
        format!(
            "{:>10}  {:>10}  {:>10}  {:>10}  {}\n",
            sizes[0],
            sizes[1],
            sizes[2],
            sizes[3],
            printable(name)
        )
    };
    let mut text = line(["plain", "would save", "packed", "saved"], "model");
    for row in rows {
        let saved = row.original_bytes.saturating_sub(row.packed_bytes);
        let sizes = [row.plain_bytes, row.would_save, row.packed_bytes, saved].map(size);
        text += &line(sizes.each_ref().map(String::as_str), &row.model);
    }
    text
}
