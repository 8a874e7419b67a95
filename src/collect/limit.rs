//! A process's limit on descriptors.

use std::{fs::File, hash::BuildHasher, io::Read};

use procfs::{
    FromBufRead,
    process::{LimitValue, Limits},
};
use rustc_hash::FxBuildHasher;

#[derive(Clone, Copy)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
    /// Parsing costs more than reading, and the text hardly ever changes.
    text_hash: u64,
}

impl Limit {
    pub fn read(task: u32, before: Option<Self>) -> Option<Self> {
        let mut buffer = [0; 4096];
        // The kernel makes the whole text at once, so one read gets it.
        let length = File::open(format!("/proc/{task}/limits")).and_then(|mut file| file.read(&mut buffer)).ok()?;
        let text_hash = FxBuildHasher.hash_one(&buffer[..length]);
        before.filter(|before| before.text_hash == text_hash).or_else(|| {
            let limit = Limits::from_buf_read(&buffer[..length]).ok()?.max_open_files;
            let [soft, hard] = [limit.soft_limit, limit.hard_limit].map(|limit| match limit {
                LimitValue::Unlimited => u64::MAX,
                LimitValue::Value(value) => value,
            });
            Some(Self { soft, hard, text_hash })
        })
    }
}
