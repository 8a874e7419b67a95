//! A hash map for socket inodes.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
};

pub type InodeMap<V> = HashMap<u32, V, BuildHasherDefault<InodeHasher>>;

/// The kernel numbers sockets in sequence, and a descriptor table holds them in nearly that order. Keeping neighbours
/// together makes a pass over the table walk memory in order, instead of missing the cache on every socket.
#[derive(Default)]
pub struct InodeHasher(u64);

impl Hasher for InodeHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|byte| self.write_u32((self.0 as u32).rotate_left(8) ^ u32::from(*byte)));
    }

    fn write_u32(&mut self, inode: u32) {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        // The map takes the slot from the low bits and a tag from the top ones. Only runs of eight stay together,
        // because longer runs would collide at length.
        let run = u64::from(inode / 8).wrapping_mul(GOLDEN_RATIO).rotate_left(32);
        self.0 = (run & !7 | u64::from(inode % 8)) ^ (u64::from(inode % 8) << 61);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
