//! The regions of one worker, each registered once with each of its NICs. A fence changes no key.

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use super::objects::{Domain, Keys, Mr};
use super::sys::*;
use crate::error::{Result, err};
use crate::gpu;
use crate::memory::Span;
use crate::net::backend::{Registrar, Registration};
use crate::net::registering::{by_any_method, on_each_nic};
use crate::os::sync::lock;
use crate::types::{GpuRegistration, RegionId};

/// What the worker needs in order to use a region.
pub struct Registered {
    pub span: Span,
    /// By rail.
    pub keys: Vec<Keys>,
}

#[derive(Default)]
struct State {
    /// By rail. It is empty once the rails have closed.
    domains: Vec<Arc<Domain>>,
    /// A region has no registration on a device that had failed before it came.
    regions: FxHashMap<RegionId, (Span, Vec<Option<Mr>>)>,
}

pub struct Registry {
    /// This lock is only ever held briefly.
    state: Mutex<State>,
    /// Written while `close` deregisters everything, so that `deregister` waits for the NICs too.
    closing: RwLock<()>,
}

impl Registry {
    pub fn new(domains: Vec<Arc<Domain>>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State { domains, ..State::default() }),
            closing: RwLock::new(()),
        })
    }

    pub fn get(&self, id: RegionId) -> Option<Registered> {
        let state = lock(&self.state);
        let (span, mrs) = state.regions.get(&id)?;
        let keys = mrs.iter().map(|mr| mr.as_ref().map_or_else(Keys::default, |it| it.keys));
        Some(Registered { span: *span, keys: keys.collect() })
    }

    pub fn close(&self) {
        let _closing = self.closing.write().unwrap_or_else(PoisonError::into_inner);
        let state = std::mem::take(&mut *lock(&self.state));
        drop(state);
    }
}

impl Registrar for Registry {
    unsafe fn register(
        self: Arc<Self>,
        region: RegionId,
        span: Span,
        how: GpuRegistration,
    ) -> Result<Registration> {
        let domains = lock(&self.state).domains.clone();
        let writes =
            if span.is_writable { IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE } else { 0 };
        // Relaxed ordering lets writes pass each other on PCIe. That is safe because nothing polls a
        // region's bytes: a completion or a read vouches for them, and neither passes a write.
        let access = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING | writes;
        let (method, mrs) = by_any_method(&span, how, |method| {
            let uses_dmabuf = method == Some(GpuRegistration::DmaBuf);
            let dmabuf = uses_dmabuf
                .then(|| gpu::export(span.device, span.address, span.len))
                .transpose()?;
            let mrs = on_each_nic(&span, &domains, |domain| {
                let _context = gpu::enter(span.device)?;
                // SAFETY: the caller's promise. Dropping the `Registration` drops the result.
                unsafe { Mr::new(domain, &span, dmabuf.as_ref(), access) }
            });
            let has_any = mrs.iter().any(Result::is_ok);
            let mrs = mrs.into_iter().zip(&domains).map(|(mr, domain)| match mr {
                Err(_) if has_any && domain.context.is_dead() => Ok(None),
                mr => mr.map(Some),
            });
            Ok((method, mrs.collect::<Result<Vec<_>>>()?))
        })?;
        let mut state = lock(&self.state);
        if state.domains.is_empty() {
            return Err(err!(Closed, "the engine has shut down"));
        }
        state.regions.insert(region, (span, mrs));
        drop(state);
        Ok(Registration { registrar: self, region, method, base: span.address })
    }

    fn deregister(&self, id: RegionId) {
        let _closing = self.closing.read().unwrap_or_else(PoisonError::into_inner);
        let mrs = lock(&self.state).regions.remove(&id);
        drop(mrs);
    }
}
