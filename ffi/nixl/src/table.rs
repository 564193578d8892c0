//! Finds what a handle stands for.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use fanrail::bindings::lock;

use crate::call::Handle;

/// Stands for every registration and target that has no bytes, and is in no table. NIXL takes 0 for no
/// handle.
pub const EMPTY: Handle = 1;

pub fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(EMPTY + 1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Its lock is never held while an entry is used or dropped.
pub struct Table<T>(Mutex<HashMap<Handle, T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Table<T> {
    pub fn insert(&self, handle: Handle, entry: T) -> Handle {
        lock(&self.0).insert(handle, entry);
        handle
    }

    pub fn get(&self, handle: Handle) -> Option<T> {
        lock(&self.0).get(&handle).cloned()
    }

    pub fn remove(&self, handle: Handle) -> Option<T> {
        lock(&self.0).remove(&handle)
    }

    pub fn select(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
        lock(&self.0).values().filter(|it| is_wanted(it)).cloned().collect()
    }
}
