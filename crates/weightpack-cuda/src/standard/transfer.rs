//! Copies between ordinary host memory and the device, on the caller's stream.
#![allow(unsafe_code)]

use bytemuck::Pod;

use crate::{DeviceSlice, Result, Stream};

/// Parts shorter than this travel together, since a driver call costs as much as copying them.
const SMALL: usize = 32 << 10;
const MAX_TOGETHER: usize = 1 << 20;

/// Copies values to the start of `to`. They must be in pageable memory, which the driver has read by the time it
/// returns, or else stay as they are until the stream has been waited for.
pub(crate) fn send<T: Pod>(stream: &Stream, values: &[T], to: DeviceSlice<'_>) -> Result<()> {
    let bytes: &[u8] = bytemuck::cast_slice(values);
    let to = to.slice(..bytes.len());
    if bytes.is_empty() {
        return Ok(());
    }
    // SAFETY: both ranges are valid. The only memory here that may be page-locked is the caller's, and
    // `Codec::call` waits for the stream before that borrow ends.
    stream.gpu.with(|driver| unsafe {
        driver.cuMemcpyHtoDAsync_v2(to.address(), bytes.as_ptr().cast(), bytes.len(), stream.handle)
    })
}

/// Fills `values` from the start of `from`, once the stream gets there.
pub(super) fn receive<T: Pod>(stream: &Stream, from: DeviceSlice<'_>, values: &mut [T]) -> Result<()> {
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(values);
    let from = from.slice(..bytes.len());
    // SAFETY: both ranges are valid, and stay borrowed until the copy has finished.
    stream.gpu.with(|driver| unsafe {
        if !bytes.is_empty() {
            driver.cuMemcpyDtoHAsync_v2(
                bytes.as_mut_ptr().cast(),
                from.address(),
                bytes.len(),
                stream.handle,
            )?;
        }
        driver.cuStreamSynchronize(stream.handle)
    })
}

pub(crate) fn receive_vec<T: Pod>(stream: &Stream, from: DeviceSlice<'_>, count: usize) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count];
    receive(stream, from, &mut values)?;
    Ok(values)
}

/// Copies the parts into `to`, end to end.
pub(super) fn send_parts<'a>(
    stream: &Stream,
    parts: impl Iterator<Item = &'a [u8]>,
    to: DeviceSlice<'_>,
) -> Result<()> {
    let (mut gathered, mut at) = (Vec::new(), 0);
    for part in parts {
        if part.len() >= SMALL || gathered.len() >= MAX_TOGETHER {
            send(stream, &gathered, to.slice(at - gathered.len()..))?;
            gathered.clear();
        }
        if part.len() >= SMALL {
            send(stream, part, to.slice(at..))?;
        } else {
            gathered.extend_from_slice(part);
        }
        at += part.len();
    }
    send(stream, &gathered, to.slice(at - gathered.len()..))
}

/// Fills each part from its offset in `from`. The offsets must rise.
pub(super) fn receive_parts(
    stream: &Stream,
    from: DeviceSlice<'_>,
    mut parts: &mut [(usize, &mut [u8])],
) -> Result<()> {
    while let Some(&(start, _)) = parts.first() {
        let near = |(at, part): &&(usize, &mut [u8])| part.len() < SMALL && at - start < MAX_TOGETHER;
        let together;
        (together, parts) = parts.split_at_mut(parts.iter().take_while(near).count().max(1));
        match together {
            [(_, part)] => receive(stream, from.slice(start..), part)?,
            _ => {
                let end = together.last().map_or(start, |(at, part)| at + part.len());
                let bytes = receive_vec::<u8>(stream, from.slice(start..), end - start)?;
                together
                    .iter_mut()
                    .for_each(|(at, part)| part.copy_from_slice(&bytes[*at - start..][..part.len()]));
            }
        }
    }
    Ok(())
}
