-- Every operation of the Redis store, each atomic. ARGV holds its name and its arguments, a msgpack array.
--
-- A slot is a key that was claimed: a hash of its epoch, and of a record's head, data and answer if it has them. A head
-- is 'CHECKSUM EXPIRY VERSION'. Nothing has a TTL, so no volatile-* policy can evict it.
-- Redis does not roll a script back, but it refuses only a script's first write when it is out of memory or disk.

local FORMAT, FORMAT_KEY = '2', 'qlstm:format'
local BUNDLE = 'qlstm:bundle:'
local UPLOAD = 'qlstm:upload:' -- The first parts of a large bundle. They expire if their sender stops.
local UPLOAD_SECONDS = 60
local LEASES = 'qlstm:leases' -- Bundles, by the time until which they stay without sessions.
local PREFIX = 'qlstm:2:'
local SLOT = PREFIX .. 'slot:'
local EPOCH = PREFIX .. 'epoch'
local HEADS = PREFIX .. 'heads' -- A second copy of each head, which shows when a slot has vanished or missed a write.
local SCHEDULE = PREFIX .. 'schedule' -- Records, by a time at or before their expiry. A sweep corrects it, so steps need not.
local UNUSED = PREFIX .. 'unused' -- Slots without a record, by the time at which their claim ends.
local EXPIRED = PREFIX .. 'expired' -- Keys, by the time until which they say that they expired.
local USERS = PREFIX .. 'users' -- The number of records of each version.
local OWNERS, OWNED = PREFIX .. 'owners', PREFIX .. 'owned:' -- Those who have sessions, and each one's keys in order.
local ANSWERS = PREFIX .. 'answers' -- The keys that have one, oldest first.
local ANSWER_BYTES = PREFIX .. 'answer-bytes'
local UPGRADING = PREFIX .. 'upgrading' -- The keys that are still in format 1.
local OLD_SLOT, OLD_EPOCH, OLD_SCHEDULE, OLD_USERS = 'qlstm:slot:', 'qlstm:epoch', 'qlstm:schedule', 'qlstm:users'
local SEAL_BYTES = 4 -- Of the checksum before an answer
local FULL_CLAIM_SECONDS = 5 -- How long a server that is out of memory keeps a claim on a key without a record

local call = redis.call

-- A write that changes nothing. A replica refuses it, and a server that is out of memory lets the later ones through.
local function touch()
  call('DEL', PREFIX .. 'nothing')
end

local function parse(head)
  local expiry, version = string.match(head or '', '^%x+ (%S+) (.*)$')
  return tonumber(expiry or ''), version
end

local function owner_of(key)
  return string.match(key, '^[^/]*')
end

local function enrol(key, version)
  call('HINCRBY', USERS, version, 1)
  if version ~= '' then
    call('ZADD', OWNED .. owner_of(key), 0, key)
    call('SADD', OWNERS, owner_of(key))
  end
end

local function withdraw(key, version)
  if version and call('HINCRBY', USERS, version, -1) <= 0 then
    call('HDEL', USERS, version)
  end
  local owner = owner_of(key)
  if call('ZREM', OWNED .. owner, key) == 1 and call('EXISTS', OWNED .. owner) == 0 then
    call('SREM', OWNERS, owner)
  end
end

local function drop_answer(key)
  local size = call('HSTRLEN', SLOT .. key, 'answer')
  call('ZREM', ANSWERS, key)
  if size > 0 then
    call('HDEL', SLOT .. key, 'answer', 'answered')
    call('DECRBY', ANSWER_BYTES, size - SEAL_BYTES)
  end
end

local function keep_answer(key, answer)
  local newest = call('ZRANGE', ANSWERS, -1, -1, 'WITHSCORES')[2] or 0
  call('HSET', SLOT .. key, 'answer', answer, 'answered', 1)
  call('ZADD', ANSWERS, newest + 1, key)
  call('INCRBY', ANSWER_BYTES, #answer - SEAL_BYTES)
end

local function bound_answers(most)
  while tonumber(call('GET', ANSWER_BYTES) or 0) > most do
    local oldest = call('ZRANGE', ANSWERS, 0, 0)[1]
    if oldest then
      drop_answer(oldest)
    else
      call('DEL', ANSWER_BYTES)
    end
  end
end

local function put(key, old_head, head, data)
  call('HSET', SLOT .. key, 'head', head, 'data', data)
  call('HSET', HEADS, key, head)
  local old_expiry, old_version = parse(old_head)
  local expiry, version = parse(head)
  if old_version ~= version then
    withdraw(key, old_version)
    enrol(key, version)
    call('ZREM', UNUSED, key)
    call('ZREM', EXPIRED, key)
  end
  if not old_expiry or expiry < old_expiry then
    call('ZADD', SCHEDULE, expiry, key)
  end
end

local function remove(key)
  local _, version = parse(call('HGET', SLOT .. key, 'head') or call('HGET', HEADS, key))
  drop_answer(key)
  call('DEL', SLOT .. key)
  call('HDEL', HEADS, key)
  for _, set in ipairs({ SCHEDULE, UNUSED, EXPIRED }) do
    call('ZREM', set, key)
  end
  withdraw(key, version)
end

-- 'absent', 'damaged' if the two heads differ, or 'record' with its expiry and version.
local function look(key)
  local head, copy = call('HGET', SLOT .. key, 'head'), call('HGET', HEADS, key)
  if not head and not copy then
    return 'absent'
  end
  local expiry, version = parse(head)
  if head ~= copy or not expiry then
    return 'damaged'
  end
  return 'record', expiry, version
end

local function expire(key, expired_until)
  remove(key)
  call('ZADD', EXPIRED, expired_until, key)
end

-- Follows the clock where it can, so that epochs do not repeat even after the server has lost its data.
local function next_epoch()
  local clock = call('TIME')
  local epoch = math.max((tonumber(call('GET', EPOCH) or '') or 0) + 1, clock[1] * 1000000 + clock[2])
  call('SET', EPOCH, string.format('%.0f', epoch))
  return epoch
end

local operations = {}

-- A server that is out of memory takes claims too, since a session must be claimed before it can be deleted. Only those
-- on keys without a record take more memory, so they end soon.
function operations.claim(keys, now, unused_until, expired_until)
  if redis.pcall('SET', PREFIX .. 'probe', 0).err then
    touch()
    unused_until = now + FULL_CLAIM_SECONDS
  end
  local epoch, found = next_epoch(), {}
  local epoch_text = string.format('%.0f', epoch)
  for index, key in ipairs(keys) do
    local kind, expiry, version = look(key)
    if kind == 'record' and expiry <= now and version ~= '' then
      expire(key, expired_until)
      kind = 'absent'
    end
    if kind == 'absent' then
      call('ZADD', UNUSED, unused_until, key)
      kind = call('ZSCORE', EXPIRED, key) and 'expired' or kind
    end
    call('HSET', SLOT .. key, 'epoch', epoch_text)
    found[index] = kind == 'record' and call('HMGET', SLOT .. key, 'head', 'data', 'answer') or kind
  end
  return { epoch, found }
end

function operations.commit(versions, writes, deletes, checks, most_answer_bytes)
  for _, version in ipairs(versions) do
    if version ~= '' and call('EXISTS', BUNDLE .. version) == 0 then
      return version
    end
  end
  local fenced, doomed, answered = {}, {}, false
  -- The slot, if the entry carries its epoch.
  local function held(entry)
    local slot = call('HMGET', SLOT .. entry[1], 'epoch', 'head', 'answered')
    if tonumber(slot[1]) == entry[2] then
      return slot
    end
    fenced[#fenced + 1] = entry[1]
  end
  for _, check in ipairs(checks) do
    held(check)
  end
  for _, delete in ipairs(deletes) do
    if held(delete) then
      doomed[#doomed + 1] = delete[1]
    end
  end
  for _, write in ipairs(writes) do
    local slot, key, answer = held(write), write[1], write[5]
    if slot then
      put(key, slot[2], write[3], write[4])
      if slot[3] then
        drop_answer(key)
      end
      if answer ~= '' then
        keep_answer(key, answer)
        answered = true
      end
    end
  end
  if answered then
    bound_answers(most_answer_bytes)
  end
  -- Even a mere check must fail on a former primary, whose epochs may be stale.
  touch()
  for _, key in ipairs(doomed) do
    remove(key)
  end
  return fenced
end

function operations.put_bundle(version, data, kept_until)
  call('SET', BUNDLE .. version, data)
  call('ZADD', LEASES, 'GT', kept_until, version)
end

function operations.add_to_upload(upload, start, part)
  if call('STRLEN', UPLOAD .. upload) ~= start then
    return redis.error_reply('the first parts of a bundle were lost')
  end
  call('APPEND', UPLOAD .. upload, part)
  call('EXPIRE', UPLOAD .. upload, UPLOAD_SECONDS)
end

function operations.put_uploaded_bundle(version, upload, kept_until)
  call('RENAME', UPLOAD .. upload, BUNDLE .. version)
  call('PERSIST', BUNDLE .. version)
  call('ZADD', LEASES, 'GT', kept_until, version)
end

function operations.has_bundle(version)
  return call('EXISTS', BUNDLE .. version)
end

function operations.get_bundle(version)
  return call('GET', BUNDLE .. version)
end

function operations.drop_bundle(version)
  call('DEL', BUNDLE .. version)
  call('ZREM', LEASES, version)
end

-- Gives the last key that it looked at, and the sessions up to there.
function operations.list(owner, after, most, now)
  touch()
  local keys, found = call('ZRANGEBYLEX', OWNED .. owner, '(' .. after, '+', 'LIMIT', 0, most), {}
  for _, key in ipairs(keys) do
    local kind, expiry = look(key)
    if kind == 'damaged' then
      found[#found + 1] = { key, false, false }
    elseif kind == 'record' and expiry > now then
      found[#found + 1] = { key, unpack(call('HMGET', SLOT .. key, 'head', 'data')) }
    end
  end
  return { keys[#keys] or false, found }
end

function operations.peek(keys, now)
  touch()
  local found = {}
  for index, key in ipairs(keys) do
    local kind, expiry = look(key)
    found[index] = kind == 'record' and expiry > now and call('HMGET', SLOT .. key, 'head', 'data')
  end
  return found
end

function operations.sweep(now, most, expired_until, keep, kept_until, most_answer_bytes, most_expired)
  touch()
  local expired, more = {}, false
  local function due(set)
    local keys = call('ZRANGEBYSCORE', set, '-inf', now, 'LIMIT', 0, most)
    more = more or #keys == most
    return ipairs(keys)
  end
  for _, key in due(UNUSED) do
    call('ZREM', UNUSED, key)
    if look(key) == 'absent' then
      call('DEL', SLOT .. key)
    end
  end
  for _, key in due(EXPIRED) do
    call('ZREM', EXPIRED, key)
  end
  for _, key in due(SCHEDULE) do
    local kind, expiry, version = look(key)
    if kind ~= 'record' then
      call('ZREM', SCHEDULE, key) -- Nobody knows when a damaged head expires, so it waits to be deleted.
    elseif expiry > now then
      call('ZADD', SCHEDULE, expiry, key)
    elseif version == '' then
      remove(key)
    else
      expire(key, expired_until)
      expired[#expired + 1] = key
    end
  end
  call('ZREMRANGEBYRANK', EXPIRED, 0, -most_expired - 1)
  bound_answers(most_answer_bytes)
  for _, version in ipairs(keep) do
    call('ZADD', LEASES, 'XX', 'GT', kept_until, version)
  end
  for _, version in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    if call('HEXISTS', USERS, version) == 0 then
      operations.drop_bundle(version)
    end
  end
  return { expired, more and 1 or 0 }
end

function operations.counts()
  local owners = {}
  for index, owner in ipairs(call('SMEMBERS', OWNERS)) do
    owners[index] = { owner, call('ZCARD', OWNED .. owner) }
  end
  return { call('ZCARD', EXPIRED), call('ZCARD', LEASES), owners }
end

function operations.probe()
  call('SET', PREFIX .. 'probe', call('TIME')[2])
end

local upgrades = {}

-- A replica of format 1 reads the format only when it starts. So this ends every epoch that it holds, and gives the
-- keys that its claims, sweeps and counts begin with a type that makes them fail.
function upgrades.begin_upgrade()
  local found = call('GET', FORMAT_KEY)
  if found and found ~= '1' then
    return found
  end
  touch()
  call('SET', FORMAT_KEY, FORMAT)
  if call('TYPE', OLD_SCHEDULE).ok == 'zset' then
    call('RENAME', OLD_SCHEDULE, UPGRADING)
    for _, key in ipairs(call('ZRANGE', UPGRADING, 0, -1)) do
      call('HDEL', OLD_SLOT .. key, 'epoch')
    end
  end
  if call('TYPE', OLD_EPOCH).ok == 'string' then
    call('RENAME', OLD_EPOCH, EPOCH)
  end
  call('DEL', 'qlstm:tombstones')
  call('HSET', OLD_EPOCH, 'format', FORMAT)
  call('MSET', OLD_SCHEDULE, FORMAT, OLD_USERS, FORMAT)
  return FORMAT
end

function upgrades.read_old_slots(most, most_bytes)
  local slots, bytes = {}, 0
  for index, key in ipairs(call('ZRANGE', UPGRADING, 0, most - 1)) do
    slots[index] = { key, unpack(call('HMGET', OLD_SLOT .. key, 'kind', 'due', 'version', 'data')) }
    bytes = bytes + #(slots[index][5] or '')
    if bytes > most_bytes then
      break
    end
  end
  return slots
end

-- Several replicas may upgrade at once, and each slot is moved by the first.
function upgrades.move_old_slots(slots)
  for _, slot in ipairs(slots) do
    local key, kind, due, head = unpack(slot)
    if call('ZREM', UPGRADING, key) == 1 then
      if kind == 'session' then
        put(key, false, head, call('HGET', OLD_SLOT .. key, 'data'))
      elseif kind == 'expired' then
        call('ZADD', EXPIRED, due, key)
      end
      call('DEL', OLD_SLOT .. key)
    end
  end
end

local operation = upgrades[ARGV[1]]
if not operation then
  -- Checked at every call, so that a later format need do no more than change this key.
  if call('GET', FORMAT_KEY) ~= FORMAT or call('EXISTS', UPGRADING) == 1 then
    return redis.error_reply('OTHERFORMAT the store is not in format ' .. FORMAT)
  end
  operation = operations[ARGV[1]]
end
return operation(unpack(cmsgpack.unpack(ARGV[2])))
