//! Local memory, and the Python object that owns it.
//!
//! The locks here are taken only under the GIL and never wait, so a fork cannot leave one held.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use fanrail::bindings::{ForkGuard, lock};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyTuple};

use crate::array::Array;
use crate::background::{self, InUse, SendableRef};
use crate::blocking;
use crate::error::{Result, fail, wrong_type};
use crate::pending::{ENTER, LEAVE_CLOSING, Pending, limit};
use crate::values::{self, Seconds, Unsigned};

/// How much is copied between two checks for Ctrl-C. It takes some tens of milliseconds.
const COPY_STEP_BYTES: usize = 64 << 20;

/// What a caller registers: an array, or a raw address.
pub struct Memory {
    pub address: u64,
    pub size: usize,
    pub read_only: bool,
    pub owner: Option<SendableRef>,
}

impl Memory {
    pub fn new(
        memory: &Bound<'_, PyAny>,
        size: Option<Unsigned>,
        read_only: bool,
        owner: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let array = match size {
            Some(_) => None,
            None if memory.is_instance_of::<PyInt>() || owner.is_some() => {
                return Err(wrong_type("give an array alone, or a raw address with its size"));
            }
            None => Some(Array::kept(memory)?),
        };
        let (address, size, read_only, owner) = match &array {
            Some(Array { shape, owner }) => (
                shape.address,
                shape.dense_bytes()?,
                read_only || shape.is_read_only,
                Some(&**owner),
            ),
            None => {
                (memory.extract::<Unsigned>()?.0, size.map_or(0, Unsigned::size), read_only, owner)
            }
        };
        Ok(Self { address, size, read_only, owner: owner.map(SendableRef::new) })
    }
}

/// A region with the Python object that owns its memory. Fields drop in order, so on any thread the
/// region closes before the owner is released.
///
/// The garbage collector is not told of the owner. In a cycle, it could otherwise finalize the
/// owner while the region was still open.
pub struct OwnedRegion {
    region: fanrail::Region,
    owner: Mutex<Option<SendableRef>>,
}

impl OwnedRegion {
    pub fn new(region: fanrail::Region, owner: Option<SendableRef>) -> Self {
        Self { region, owner: Mutex::new(owner) }
    }
}

/// A transfer whose handle Python dropped while it ran, with the CUDA event that it borrows. Each of
/// its regions keeps it, and stays open until it has ended.
pub struct DetachedTransfer {
    pub transfer: fanrail::Transfer,
    pub _event: Option<Arc<SendableRef>>,
}

/// A region that Python has dropped, kept until its transfers have ended.
struct DroppedRegion {
    transfers: Vec<Arc<DetachedTransfer>>,
    _owned: Arc<OwnedRegion>,
    _engine: Option<SendableRef>,
}

impl InUse for DroppedRegion {
    fn is_in_use(&self) -> bool {
        self.transfers.iter().any(is_running)
    }
}

fn is_running(transfer: &Arc<DetachedTransfer>) -> bool {
    transfer.transfer.poll().is_none()
}

/// Registered host or GPU memory. Dropping it closes it, once its transfers have ended.
#[pyclass(module = "fanrail", frozen)]
pub struct Region {
    owned: Arc<OwnedRegion>,
    /// Transfers that were running when Python dropped their handles.
    detached: Mutex<Vec<Arc<DetachedTransfer>>>,
    /// False for a raw address without an owner. The caller may free that memory as soon as this
    /// object is gone, so the region cannot stay open for its transfers.
    owns_memory: bool,
    /// A token for each `withdraw` and `close`, which lives for as long as that call runs.
    withdrawals: Mutex<Vec<Weak<()>>>,
    fork_guard: ForkGuard,
    /// Keeps our engine running.
    engine: Option<Py<PyAny>>,
}

impl Region {
    pub fn new(engine: Option<&Bound<'_, PyAny>>, owned: OwnedRegion, owns_memory: bool) -> Self {
        let (owned, engine) = (Arc::new(owned), engine.map(|it| it.clone().unbind()));
        Self {
            owned,
            detached: Mutex::default(),
            owns_memory,
            withdrawals: Mutex::default(),
            fork_guard: ForkGuard::new(),
            engine,
        }
    }

    fn without_engine(py: Python<'_>, owned: OwnedRegion, owns_memory: bool) -> Result<Self> {
        let region = Self::new(None, owned, owns_memory);
        background::start(py)?;
        Ok(region)
    }

    pub fn inner(&self) -> &fanrail::Region {
        &self.owned.region
    }

    pub fn keep_open_for(&self, transfer: &Arc<DetachedTransfer>) {
        let mut detached = lock(&self.detached);
        if detached.len() == detached.capacity() {
            detached.retain(is_running);
            // Leaves as much room as was looked through, which keeps the cost of a call constant.
            let running = detached.len();
            detached.reserve(running);
        }
        detached.push(transfer.clone());
    }

    /// Runs `withdraw` or `close`, which goes on by itself after Ctrl-C.
    fn take_back(
        &self,
        py: Python<'_>,
        call: fn(&fanrail::Region) -> fanrail::Result<()>,
    ) -> Result<()> {
        let (owned, token) = (self.owned.clone(), Arc::new(()));
        let mut withdrawals = lock(&self.withdrawals);
        withdrawals.retain(|token| token.strong_count() > 0);
        withdrawals.push(Arc::downgrade(&token));
        drop(withdrawals);
        blocking::call_driver(py, move || {
            let _token = token;
            call(&owned.region)
        })
    }

    /// Publishing must not go on after Ctrl-C, since the caller takes the exception to mean that peers
    /// have no access. It is slow only behind a withdrawal, so that is waited for first, interruptibly.
    fn publish_by(
        &self,
        py: Python<'_>,
        publish: impl FnOnce(&fanrail::Region) -> fanrail::Result<()> + Send,
    ) -> Result<()> {
        self.fork_guard.check()?;
        let withdrawals = lock(&self.withdrawals).clone();
        blocking::wait_for_ever(py, |time| {
            std::thread::sleep(time.min(Duration::from_millis(1)));
            withdrawals.iter().all(|token| token.strong_count() == 0).then_some(())
        })?;
        Ok(py.detach(|| publish(self.inner()))?)
    }

    /// Calls `copy` for each step of `0..len`, with a check for Ctrl-C between them. A range that
    /// leaves the region is one step, so that it is refused before any byte is copied.
    fn copy_stepwise(
        &self,
        py: Python<'_>,
        (offset, len): (usize, usize),
        mut copy: impl FnMut(Range<usize>) -> fanrail::Result<()> + Send,
    ) -> Result<()> {
        let fits = offset.saturating_add(len) <= self.size();
        let (step, mut start) = (if fits { COPY_STEP_BYTES } else { len }, 0);
        loop {
            let end = len.min(start + step);
            blocking::uninterruptibly(py, || copy(start..end))?;
            if end == len {
                return Ok(());
            }
            py.check_signals()?;
            start = end;
        }
    }

    /// Call this only once no NIC of this process can touch the memory.
    fn release_owner(&self, py: Python<'_>) {
        let owner = lock(&self.owned.owner).take();
        owner.into_iter().for_each(|owner| owner.release_now(py));
    }

    /// Closing fails only in a forked child, whose copy of the memory no NIC knows.
    fn close_uninterruptibly(&self, py: Python<'_>) {
        let _ = blocking::uninterruptibly(py, || self.inner().close());
        self.release_owner(py);
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let transfers = std::mem::take(&mut *lock(&self.detached));
        Python::attach(|py| {
            if self.owns_memory && transfers.iter().any(is_running) {
                let _engine = self.engine.as_ref().map(|it| SendableRef::new(it.bind(py)));
                background::drop_when_unused(DroppedRegion {
                    transfers,
                    _owned: self.owned.clone(),
                    _engine,
                });
            } else {
                self.close_uninterruptibly(py);
            }
        });
    }
}

#[pymethods]
impl Region {
    /// Allocates zeroed memory that belongs to no engine. Only a `File` can use it.
    ///
    /// Raises:
    /// - `InvalidArgumentError`: the size is 0 or absurd.
    /// - `MemoryError`: the memory cannot be allocated.
    /// - `UnavailableError`, `CudaError`: there is no such GPU, or its driver failed.
    #[staticmethod]
    fn alloc(py: Python<'_>, device: &str, size: Unsigned) -> Result<Self> {
        let device = values::device(device)?;
        let region =
            blocking::call_for(py, device, move || fanrail::Region::alloc(device, size.size()))?;
        Self::without_engine(py, OwnedRegion::new(region, None), true)
    }

    /// Like `Engine.register`, for memory that only a `File` will use. No NIC is told of it, so this
    /// takes microseconds at any size.
    ///
    /// Raises:
    /// - `InvalidArgumentError`: the array is empty or has gaps, or its memory does not hold its
    ///   values.
    /// - `InvalidArgumentError`: the address or the size is 0, or the memory is CUDA managed
    ///   memory.
    /// - `OutOfRangeError`: part of the range is not mapped.
    /// - `CudaError`: the driver cannot describe the memory.
    #[staticmethod]
    #[pyo3(signature = (memory, size=None, *, read_only=false, owner=None))]
    fn register(
        memory: &Bound<'_, PyAny>,
        size: Option<Unsigned>,
        read_only: bool,
        owner: Option<&Bound<'_, PyAny>>,
    ) -> Result<Self> {
        let Memory { address, size, read_only, owner } =
            Memory::new(memory, size, read_only, owner)?;
        let (options, owns_memory) =
            (fanrail::RegionOptions::new().read_only(read_only), owner.is_some());
        // SAFETY: as in `Engine.register`.
        let register =
            || unsafe { fanrail::Region::register_with(address as *mut u8, size, &options) };
        let region = blocking::uninterruptibly(memory.py(), register)?;
        Self::without_engine(memory.py(), OwnedRegion::new(region, owner), owns_memory)
    }

    /// The address of its first byte. For GPU memory it is a CUDA device pointer.
    #[getter]
    fn address(&self) -> u64 {
        self.inner().address()
    }

    /// The size in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.inner().size()
    }

    /// "host", or a GPU such as "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.inner().device().to_string()
    }

    /// How GPU memory was registered. `None` for host memory.
    #[getter]
    fn gpu_registration(&self) -> Option<String> {
        self.inner().gpu_registration().map(values::word)
    }

    /// Lets admitted peers look the region up, by this name or by address. With an empty name, they
    /// can look it up only by address. `access` is "read", "write" or "read_write".
    ///
    /// Raises:
    /// - `AlreadyExistsError`: the region is already published, or another region has the name.
    /// - `RefusedError`: the region is read-only, and the access allows writing.
    /// - `LimitExceededError`: the name is too long.
    /// - `InvalidArgumentError`: the region belongs to no engine.
    /// - `StaleRegionError`: the region has been closed or unmapped.
    /// - `ClosedError`: the engine has shut down.
    fn publish(&self, py: Python<'_>, name: &str, access: &str) -> Result<()> {
        let access = values::access(access)?;
        self.publish_by(py, |region| region.publish(name, access))
    }

    /// Like `publish`, and refuses every transfer that has no ticket.
    fn publish_ticketed(&self, py: Python<'_>, name: &str, access: &str) -> Result<()> {
        let access = values::access(access)?;
        self.publish_by(py, |region| region.publish_ticketed(name, access))
    }

    /// Takes the region back from all peers, and waits until none can write or read it. It stays
    /// registered, and can be published again.
    fn withdraw(&self, py: Python<'_>) -> Result<()> {
        self.take_back(py, fanrail::Region::withdraw)
    }

    /// Withdraws the region, cancels our own transfers that use it, and waits until no NIC touches
    /// it. Then frees the memory, or releases its array.
    ///
    /// A write to a file whose `Transfer` has been dropped is finished instead.
    fn close(&self, py: Python<'_>) -> Result<()> {
        self.take_back(py, fanrail::Region::close)?;
        self.release_owner(py);
        Ok(())
    }

    /// Like `withdraw`, without waiting. By default there is no deadline.
    ///
    /// Raises:
    /// - `TimedOutError`: the deadline passed. The withdrawal goes on, and the memory is not safe yet.
    /// - `InvalidArgumentError`: the region belongs to no engine.
    #[pyo3(signature = (*, deadline=None))]
    fn start_withdraw(this: &Bound<'_, Self>, deadline: Option<Seconds>) -> Result<Pending> {
        let region = this.get().inner();
        Ok(Pending::of_nothing(this.py().detach(|| region.start_withdraw(limit(deadline)))?, this))
    }

    /// Like `close`, without waiting. By default there is no deadline.
    ///
    /// Raises:
    /// - `TimedOutError`: the deadline passed. Closing goes on, and the memory is not safe yet.
    /// - `InvalidArgumentError`: the region belongs to no engine.
    /// - `IoError`: no thread can be started.
    #[pyo3(signature = (*, deadline=None))]
    fn start_close(this: &Bound<'_, Self>, deadline: Option<Seconds>) -> Result<Pending> {
        let region = this.get().inner();
        let call = this.py().detach(|| region.start_close(limit(deadline)))?;
        Ok(Pending::new(call, this, |(), region| {
            region.cast::<Self>()?.get().release_owner(region.py());
            Ok(region.py().None().into_bound(region.py()))
        }))
    }

    /// Copies bytes or a host array into the region, and waits until they are there.
    ///
    /// Raises:
    /// - `RefusedError`: the region is read-only.
    /// - `OutOfRangeError`: the range leaves the region.
    /// - `StaleRegionError`: the region has been closed or unmapped.
    /// - `CudaError`: the driver's copy failed.
    fn copy_in(&self, offset: Unsigned, data: &Bound<'_, PyAny>) -> Result<()> {
        let array = Array::new(data)?;
        let bytes = array.bytes()?;
        let offset = offset.size();
        self.copy_stepwise(data.py(), (offset, bytes.len()), |step| {
            self.inner().copy_in(offset + step.start, &bytes[step])
        })
    }

    /// Copies `len` bytes out of the region.
    ///
    /// Raises:
    /// - `OutOfRangeError`: the range leaves the region.
    /// - `StaleRegionError`: the region has been closed or unmapped.
    /// - `CudaError`: the driver's copy failed.
    fn copy_out<'py>(
        &self,
        py: Python<'py>,
        offset: Unsigned,
        len: Unsigned,
    ) -> Result<Bound<'py, PyBytes>> {
        let (size, most) = (len.size(), self.size());
        if size > most {
            return Err(fail!(OutOfRange, "{size} bytes are more than the region's {most}"));
        }
        let offset = offset.size();
        Ok(PyBytes::new_with(py, size, |bytes| {
            Ok(self.copy_stepwise(py, (offset, size), |step| {
                self.inner().copy_out(offset + step.start, &mut bytes[step])
            })?)
        })?)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close_uninterruptibly(_exception.py());
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        ENTER.call(this.py(), (this,))
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        LEAVE_CLOSING.call(this.py(), (this,))
    }

    fn __repr__(&self) -> String {
        format!("<fanrail {:?}>", self.inner())
    }
}
