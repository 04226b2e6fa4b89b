//! One limit's item in the `RateLimit` header.

use crate::Limit;

/// Every request makes one, so it is built from copies of a fixed size, which cost far less than the
/// general kind.
pub(crate) struct StateItem {
    /// Room for the longest rule name and period, and four parameters.
    text: [u8; 160],
    length: usize,
}

impl StateItem {
    /// Draft 12 renamed `r` and `t` to `a` and `w`. Readers skip what they do not know, so sending
    /// both serves old and new.
    #[inline(always)]
    pub fn new(label: &str, remaining: u64, micros_to_next_unit: u64) -> Self {
        let mut item = Self {
            text: [0; 160],
            length: label.len(),
        };
        item.text[..label.len()].copy_from_slice(label.as_bytes());
        let available = digits(remaining);
        let window = digits(micros_to_next_unit.div_ceil(1_000_000));
        for (name, (digits, count)) in [
            (b";a=", available),
            (b";w=", window),
            (b";r=", available),
            (b";t=", window),
        ] {
            let parameter = &mut item.text[item.length..][..19];
            parameter[..3].copy_from_slice(name);
            parameter[3..].copy_from_slice(&digits.to_le_bytes());
            item.length += 3 + count;
        }
        item
    }
}

impl AsRef<[u8]> for StateItem {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.text[..self.length]
    }
}

/// Up to 13 decimal digits, the first in the lowest byte, and how many there are.
#[inline(always)]
fn digits(number: u64) -> (u128, usize) {
    const ZEROS: u64 = u64::from_le_bytes([b'0'; 8]);
    let unpadded = |eight: u64| {
        let zeros = (eight.trailing_zeros() / 8).min(7);
        (
            u128::from((eight | ZEROS) >> (8 * zeros)),
            8 - zeros as usize,
        )
    };
    if number < 100_000_000 {
        return unpadded(eight_digits(number));
    }
    super::seldom(move || {
        let number = number.min(Limit::MAX_COUNT);
        let (high, count) = unpadded(eight_digits(number / 100_000_000));
        let low = u128::from(eight_digits(number % 100_000_000) | ZEROS);
        (high | low << (8 * count), count + 8)
    })
}

/// Splits the number into halves, quarters and digits, all of a kind with one multiplication.
#[inline(always)]
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | (number % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | (fours - hundreds * 100) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    tens | (twos - tens * 10) << 8
}

#[cfg(test)]
mod tests {
    #[test]
    fn digits_spell_numbers_of_every_length() {
        let mut random = fastrand::Rng::with_seed(1);
        let around_powers = (0..12).flat_map(|it| [10u64.pow(it) - 1, 10u64.pow(it)]);
        let others = (0..20_000).map(|it| random.u64(..=10u64.pow(it % 13)));
        for number in (0..10_000).chain(around_powers).chain(others) {
            let (digits, count) = super::digits(number);
            assert_eq!(
                digits.to_le_bytes()[..count],
                *number.to_string().as_bytes()
            );
        }
    }
}
