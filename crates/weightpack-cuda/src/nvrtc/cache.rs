//! Compiled kernels, in memory and on disk.
//!
//! A file is named by its key, and holds a checksum of the key and the image, then the image. It is written under
//! another name and renamed, so processes can share the folder. Any failure on disk is only a miss.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use twox_hash::XxHash3_128;

/// Names the folder. If it is empty, nothing is kept on disk.
const VARIABLE: &str = "WEIGHTPACK_KERNEL_CACHE";
/// Far more than any kernel takes.
const MAX_FILE_LEN: u64 = 16 << 20;

/// How many specialised kernels have come from each place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// Those that NVRTC compiled.
    pub compiled: usize,
    /// Those read from the cache's folder.
    pub from_disk: usize,
    /// Those that the process had already.
    pub from_memory: usize,
}

/// A hash of all that decides an image.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u128);

impl Key {
    pub(super) fn of<'a>(parts: impl IntoIterator<Item = &'a str>) -> Self {
        let hashes = parts.into_iter().flat_map(|part| XxHash3_128::oneshot(part.as_bytes()).to_le_bytes());
        Self(XxHash3_128::oneshot(&Vec::from_iter(hashes)))
    }

    fn checksum(self, image: &[u8]) -> [u8; 16] {
        (XxHash3_128::oneshot(image) ^ self.0).to_le_bytes()
    }

    fn path(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:032x}.kernel", self.0))
    }
}

/// An image, or `None` for a program that did not compile.
type Image = Option<Arc<Vec<u8>>>;

pub(super) struct Cache {
    folder: Option<PathBuf>,
    images: Mutex<HashMap<Key, Arc<OnceLock<Image>>>>,
    stats: Mutex<CacheStats>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    pub(super) fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, images: Mutex::default(), stats: Mutex::default() }
    }

    pub(super) fn stats(&self) -> CacheStats {
        *lock(&self.stats)
    }

    /// Threads that want the same image wait for one of them to make it.
    pub(super) fn get(&self, key: Key, compile: impl FnOnce() -> Option<Vec<u8>>) -> Image {
        let entry = lock(&self.images).entry(key).or_default().clone();
        let mut known = true;
        let image = entry.get_or_init(|| {
            known = false;
            self.read_or_compile(key, compile).map(Arc::new)
        });
        lock(&self.stats).from_memory += usize::from(known && image.is_some());
        image.clone()
    }

    fn read_or_compile(&self, key: Key, compile: impl FnOnce() -> Option<Vec<u8>>) -> Option<Vec<u8>> {
        if let Some(image) = self.folder.as_deref().and_then(|folder| read(folder, key)) {
            lock(&self.stats).from_disk += 1;
            return Some(image);
        }
        let image = compile()?;
        lock(&self.stats).compiled += 1;
        if let Some(folder) = &self.folder {
            let _ = write(folder, key, &image);
        }
        Some(image)
    }
}

fn read(folder: &Path, key: Key) -> Option<Vec<u8>> {
    // Opening a pipe would wait for ever.
    let path = Some(key.path(folder)).filter(|path| path.is_file())?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(MAX_FILE_LEN).read_to_end(&mut bytes).ok()?;
    let (checksum, image) = bytes.split_first_chunk()?;
    (*checksum == key.checksum(image)).then(|| image.to_vec())
}

fn write(folder: &Path, key: Key, image: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[&key.checksum(image), image].concat())?;
    file.persist(key.path(folder))?;
    Ok(())
}

pub(super) fn usual_folder() -> Option<PathBuf> {
    if let Some(folder) = std::env::var_os(VARIABLE) {
        return (!folder.is_empty()).then(|| folder.into());
    }
    let absolute = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let caches = absolute(if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" });
    Some(caches.or_else(|| Some(absolute("HOME")?.join(".cache")))?.join("weightpack/kernels"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a new process gets from the folder, and how often it compiles.
    fn start(folder: &Path, key: Key) -> (Vec<u8>, usize) {
        let cache = Cache::new(Some(folder.into()));
        let image = cache.get(key, || Some(vec![7; 5000])).unwrap();
        assert_eq!(cache.get(key, || unreachable!()).unwrap(), image);
        let CacheStats { compiled, from_disk, from_memory } = cache.stats();
        assert_eq!((compiled + from_disk, from_memory), (1, 1));
        (image.to_vec(), compiled)
    }

    #[test]
    fn a_warm_start_compiles_nothing_unless_a_part_of_the_key_differs() {
        let folder = tempfile::tempdir().unwrap();
        let keys = [["ab", "c"], ["ab", "c"], ["a", "bc"], ["ab", "d"], ["a", "bc"]].map(Key::of);
        assert_eq!(keys.map(|key| start(folder.path(), key).1), [1, 0, 1, 1, 0]);
    }

    #[test]
    fn a_damaged_file_is_replaced() {
        let (folder, key, other) = (tempfile::tempdir().unwrap(), Key::of(["a"]), Key::of(["b"]));
        let folder = folder.path();
        start(folder, key);
        start(folder, other);
        let good = fs::read(key.path(folder)).unwrap();
        let flipped = |at: usize| [&good[..at], &[!good[at]], &good[at + 1..]].concat();
        let misplaced = fs::read(other.path(folder)).unwrap();
        for bad in [vec![], good[..10].to_vec(), good[..4000].to_vec(), flipped(3), flipped(99), misplaced] {
            fs::write(key.path(folder), bad).unwrap();
            assert_eq!(start(folder, key), (vec![7; 5000], 1));
            assert_eq!(fs::read(key.path(folder)).unwrap(), good);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_is_only_a_miss() {
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::of(["a"]));
        // Permissions do not stop root, so the obstacles are a folder for the file and a file for the folder.
        fs::create_dir(key.path(folder.path())).unwrap();
        fs::write(folder.path().join("file"), "").unwrap();
        for place in [folder.path(), folder.path(), &folder.path().join("file/kernels")] {
            assert_eq!(start(place, key), (vec![7; 5000], 1));
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn writers_at_once_leave_one_whole_file() {
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::of(["a"]));
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(start(folder.path(), key).0, [7; 5000]));
            }
        });
        assert_eq!(start(folder.path(), key).1, 0);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
