// A list of each class's changes, which spares the kernel that codes them a second pass over both chunks.
//
// A chunk's lists share pages of 16 words. Page 0 counts the pages that were asked for, and the list of class c starts
// on page c + 1. A page's last word says where the next is. A change is one word: the members that it skips in the high
// half, and its delta in the low. One that does not fit that is a zero, and then a word for each.
#pragma once
#include "sparse_classes.cuh"

namespace sparse {

// This and `Lists` mirror src/sparse/lists.rs.
constexpr u32 PAGE_WORDS = 16;

struct Lists {
    u64 address;
    // Either none, or more than there are classes.
    u64 pages;

    INLINE u32* words() const { return reinterpret_cast<u32*>(address); }
    INLINE bool are_whole() const { return pages > 0 && words()[0] <= pages; }
};

// No change has a delta of zero.
constexpr u32 WIDE_CHANGE = 0, LIST_END = 1 << 16;

INLINE u32 first_word_of_list() { return (1 + lane_id()) * PAGE_WORDS; }

// What finds no room is dropped, and the lists are then not whole.
struct ListWriter {
    u32* words;
    u32 room, at = first_word_of_list();
    // Words are stored four at a time, since each store takes a part of a cache line to memory.
    uint4 last = {};

    INLINE ListWriter(Lists lists) : words(lists.words()), room(lists.pages * PAGE_WORDS) {
        if (room > 0 && lane_id() == 0) words[0] = 1 + CLASSES;
        __syncwarp();
    }

    INLINE void add(u32 skipped, int delta) {
        if (skipped < 1 << 16 && widen<2>(delta) == delta) return push(skipped << 16 | u16(delta));
        push(WIDE_CHANGE);
        push(skipped);
        push(delta);
    }

    INLINE void finish() {
        do {
            store(LIST_END);
        } while (at % 4 != 0);
    }

    INLINE void push(u32 word) {
        store(word);
        if (at % PAGE_WORDS < PAGE_WORDS - 1) return;
        const u32 next = at < room ? atomicAdd(words, 1u) * PAGE_WORDS : room;
        store(next);
        at = next;
    }

    INLINE void store(u32 word) {
        last = {last.y, last.z, last.w, word};
        if (at % 4 == 3 && at < room) reinterpret_cast<uint4*>(words)[at / 4] = last;
        at++;
    }
};

// Calls `change(skipped, delta)` for each change in this lane's list, which must be whole.
template <class Change>
INLINE void read_list(Lists lists, Change change) {
    const u32* words = lists.words();
    u32 at = first_word_of_list();
    const auto next = [&] {
        if (at % PAGE_WORDS == PAGE_WORDS - 1) at = __ldg(words + at);
        return __ldg(words + at++);
    };
    for (u32 word = next(); word != LIST_END; word = next()) {
        const u32 skipped = word == WIDE_CHANGE ? next() : word >> 16;
        change(skipped, word == WIDE_CHANGE ? int(next()) : widen<2>(word));
    }
}

}  // namespace sparse
