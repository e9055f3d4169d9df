//! Answering the kernel's requests. The tree is fixed when it is mounted.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, Request,
};

use super::blocks::Blocks;
use super::file::OpenFile;
use crate::Result;
use crate::checkpoint::folder::split;
use crate::commands::folder::originals::{Original, OriginalKind};
use crate::error::InFile;
use crate::workers::lock;

/// How long the kernel may keep names and attributes, which never change.
const KEPT_FOR: Duration = Duration::from_secs(24 * 60 * 60);
/// The most that the kernel asks for at once, and the size of buffer that programs are told to use.
const REQUEST_LEN: u32 = 1 << 20;

pub(super) struct Mounted {
    /// A node's inode number is its position plus one. The top folder is first.
    nodes: Vec<Node>,
    /// By inode number.
    open_files: Mutex<HashMap<u64, Opened>>,
    blocks: Arc<Blocks>,
    open_flags: FopenFlags,
}

struct Node {
    attributes: FileAttr,
    kind: OriginalKind,
    parent: INodeNo,
    /// In the order of their names.
    children: Vec<(OsString, INodeNo)>,
}

struct Opened {
    file: Arc<OpenFile>,
    handles: usize,
}

impl Mounted {
    pub(super) fn new(entries: BTreeMap<PathBuf, Original>, threads: usize) -> Result<Self> {
        let mut nodes = Vec::<Node>::new();
        let mut folders = HashMap::new();
        for (relative, original) in entries {
            let inode = INodeNo(nodes.len() as u64 + 1);
            let (folder, name) = split(&relative);
            let parent = folders.get(folder).copied().unwrap_or(INodeNo::ROOT);
            if inode != INodeNo::ROOT {
                nodes[parent.0 as usize - 1].children.push((name.to_owned(), inode));
            }
            if let OriginalKind::Folder = original.kind {
                folders.insert(relative, inode);
            }
            nodes.push(Node {
                attributes: attributes(inode, &original)?,
                kind: original.kind,
                parent,
                children: Vec::new(),
            });
        }
        Ok(Self {
            nodes,
            open_files: Mutex::default(),
            blocks: Blocks::start(threads)?,
            open_flags: FopenFlags::FOPEN_KEEP_CACHE,
        })
    }

    fn node(&self, inode: INodeNo) -> &Node {
        &self.nodes[inode.0 as usize - 1]
    }

    /// Replies with a range of a file, or as much of it as there is.
    fn serve(&self, file: &Arc<OpenFile>, wanted: Range<u64>, reply: ReplyData) {
        let (header, replaced_len) = match &file.header {
            Some(header) => (&header.bytes[..], header.replaced_len),
            None => (&[][..], 0),
        };
        let in_header = |position: u64| position.min(header.len() as u64) as usize;
        let in_store =
            |position: u64| (position.saturating_sub(header.len() as u64) + replaced_len).min(file.len());
        let (mut position, end) = (in_store(wanted.start), in_store(wanted.end));
        let mut parts = Vec::new();
        while position < end {
            let number = file.block_at(position);
            let part_end = end.min(file.range_of(number).end);
            parts.push((self.blocks.read(file, number), file.place_in_buffer(number, position..part_end)));
            position = part_end;
        }
        let mut slices = vec![IoSlice::new(&header[in_header(wanted.start)..in_header(wanted.end)])];
        for (block, within) in &parts {
            match block.wait() {
                Ok(bytes) => slices.push(IoSlice::new(&bytes[within.clone()])),
                Err(error) => {
                    file.note_failure(error);
                    return reply.error(Errno::EIO);
                }
            }
        }
        reply.data_vectored(&slices);
    }
}

fn attributes(inode: INodeNo, original: &Original) -> Result<FileAttr> {
    let stored = &original.stored;
    let metadata = stored.metadata().or_else(|_| stored.symlink_metadata()).in_file(stored)?;
    let time = metadata.modified().in_file(stored)?;
    let (kind, size) = match &original.kind {
        OriginalKind::Folder => (FileType::Directory, 0),
        OriginalKind::Link(target) => (FileType::Symlink, target.as_os_str().len() as u64),
        OriginalKind::File(file) => (FileType::RegularFile, file.len),
    };
    Ok(FileAttr {
        ino: inode,
        size,
        blocks: size.div_ceil(512),
        atime: time,
        mtime: time,
        ctime: time,
        crtime: time,
        kind,
        perm: original.access.map_or(metadata.mode() & 0o777, |access| access.mode) as u16,
        nlink: 1,
        uid: metadata.uid(),
        gid: metadata.gid(),
        rdev: 0,
        blksize: REQUEST_LEN,
        flags: 0,
    })
}

impl Drop for Mounted {
    fn drop(&mut self) {
        self.blocks.stop();
    }
}

impl Filesystem for Mounted {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // This also sets the length of a read.
        let _ = config.set_max_write(REQUEST_LEN);
        // Reads that pass the page cache by spare a copy. Before Linux 6.6, such a file could not be mapped shared.
        if config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok() {
            self.open_flags |= FopenFlags::FOPEN_DIRECT_IO;
        }
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let children = &self.node(parent).children;
        match children.binary_search_by_key(&name, |(name, _)| name) {
            Ok(found) => reply.entry(&KEPT_FOR, &self.node(children[found].1).attributes, Generation(0)),
            Err(_) => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&KEPT_FOR, &self.node(inode).attributes);
    }

    fn readlink(&self, _: &Request, inode: INodeNo, reply: ReplyData) {
        match &self.node(inode).kind {
            OriginalKind::Link(target) => reply.data(target.as_os_str().as_encoded_bytes()),
            _ => reply.error(Errno::EINVAL),
        }
    }

    fn readdir(&self, _: &Request, inode: INodeNo, _: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let node = self.node(inode);
        let dots = [(OsString::from("."), inode), (OsString::from(".."), node.parent)];
        for (number, (name, child)) in dots.iter().chain(&node.children).enumerate().skip(offset as usize) {
            let is_full = reply.add(*child, number as u64 + 1, self.node(*child).attributes.kind, name);
            if is_full {
                break;
            }
        }
        reply.ok();
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let OriginalKind::File(original) = &self.node(inode).kind else { return reply.error(Errno::EISDIR) };
        let known = lock(&self.open_files).get(&inode.0).map(|opened| opened.file.clone());
        match known.map_or_else(|| OpenFile::new(inode.0, original).map(Arc::new), Ok) {
            Ok(file) => {
                lock(&self.open_files).entry(inode.0).or_insert(Opened { file, handles: 0 }).handles += 1;
                reply.opened(FileHandle(0), self.open_flags);
            }
            Err(error) => {
                log::warn!("{error}");
                reply.error(Errno::EIO);
            }
        }
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let file = lock(&self.open_files).get(&inode.0).map(|opened| opened.file.clone());
        match file {
            Some(file) => self.serve(&file, offset..offset + u64::from(len), reply),
            None => reply.error(Errno::EBADF),
        }
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let mut open_files = lock(&self.open_files);
        if let Some(opened) = open_files.get_mut(&inode.0) {
            opened.handles -= 1;
            if opened.handles == 0 {
                open_files.remove(&inode.0);
            }
        }
        reply.ok();
    }
}
