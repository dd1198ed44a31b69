// A team of groups shares the cells of the same sessions, and its members swap results through global memory.
//
// Each word travels with a tag that is new for every exchange, in one 64-bit store, so a reader needs no fence: a word
// with the right tag is the right word.

#ifndef TEAM
#define TEAM 1  // groups in a team
#endif
#ifndef MAILBOX_WORDS
#define MAILBOX_WORDS 0  // the most that a team swaps at once; 0 if it has nothing to swap
#endif
#ifndef FORGIVEN
#define FORGIVEN 0  // if set, looks add up over the exchanges, less this many for each
#endif

#define MEMBER (GROUP_INDEX % TEAM)
#define TEAM_INDEX (GROUP_INDEX / TEAM)

// At least every second exchange hears from all members, so nobody is ever this many exchanges ahead of a reader.
#define MAILBOXES 4
#define BURST 8  // loads in flight for one work-item

typedef struct {
    global uchar *memory;
    global uchar *flags;
    uint tag;
    int places;  // the team's sessions
    int looks;
} team_link;

// Each session has a row of `words` in every member's `rows`, of which a member has computed its own `share`.
// Afterwards every member that `listens` has whole rows. Every work-item must call it, after a barrier.
INLINE void exchange(__private team_link *link, SHARED void *rows, const int stride, const int share, const int words,
                     const bool listens) {
#if MAILBOX_WORDS > 0
    SHARED uint *all = (SHARED uint *)rows;
    const uint tag = ++link->tag;
    volatile global ulong *mailbox = (volatile global ulong *)(link->memory + MAILBOX_START) +
                                     (TEAM_INDEX * MAILBOXES + tag % MAILBOXES) * MAILBOX_WORDS;
    for (int index = get_local_id(0); index < link->places * share; index += GROUP_SIZE) {
        const int place = index / share, word = MEMBER * share + index % share;
        if (word < words) mailbox[place * words + word] = upsample(tag, all[place * stride + word]);
    }
    SYNC();  // work-items that take turns on one thread must all have posted before any waits

    const int count = listens ? link->places * words : 0;
    link->looks = FORGIVEN ? max(link->looks - FORGIVEN, 0) : 0;
    for (int first = get_local_id(0); first < count; first += BURST * GROUP_SIZE) {
        ulong mail[BURST];
        for (;;) {
            bool arrived = true;
            EACH(turn, BURST) {
                const int index = first + turn * GROUP_SIZE;
                mail[turn] = index < count ? mailbox[index] : upsample(tag, 0u);
            }
            EACH(turn, BURST) arrived &= (uint)(mail[turn] >> 32) == tag;
            if (arrived || !keeps_waiting(link->memory, link->flags, ++link->looks)) break;
        }
        EACH(turn, BURST) {
            const int index = first + turn * GROUP_SIZE;
            if (index < count) all[index / words * stride + index % words] = (uint)mail[turn];
        }
    }
    SYNC();
#endif
}
