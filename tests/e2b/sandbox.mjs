// Takes a sandbox through its life, with the SDK whose package is the argument.
import assert from 'node:assert/strict'

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/)
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL)

const { Sandbox, FileNotFoundError, TimeoutError } = await import(process.argv[2])
const metadata = { 'a&b': `100% ${process.argv[2]}` }
const sandbox = await Sandbox.create('code-interpreter-v1', { metadata, envs: { WORD: 'hello' } })
const { commands, files, pty } = sandbox

const listed = await Sandbox.list({ query: { metadata, state: ['running', 'paused'] } }).nextItems()
assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId])
assert.equal(await sandbox.isRunning(), true)

assert.equal((await commands.run('echo $WORD $USER')).stdout, 'hello user\n')
await assert.rejects(commands.run('exit 3'), { exitCode: 3 })
const cat = await commands.run('cat', { background: true, stdin: true })
assert.deepEqual((await commands.list()).map((each) => each.pid), [cat.pid])
await commands.sendStdin(cat.pid, 'fed')
await commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'fed')
assert.equal(await commands.kill(cat.pid), false)

let screen = ''
const terminal = await pty.create({ cols: 100, rows: 30, onData: (data) => (screen += Buffer.from(data)) })
await pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(screen, /30 100/)

assert.equal(await files.makeDir('folder'), true)
const change = Promise.withResolvers()
const watcher = await files.watchDir('folder', change.resolve)
await files.write([{ path: 'folder/"naïve"', data: 'text' }, { path: 'folder/empty', data: '' }])
assert.equal((await change.promise).name, '"naïve"')
await watcher.stop()
await files.write('folder/zipped', 'zipped', { gzip: true })
const entries = await files.list('folder')
assert.deepEqual(entries.map((each) => [each.name, each.size]), [['"naïve"', 4], ['empty', 0], ['zipped', 6]])
assert.equal(await files.read('folder/empty'), '')
assert.equal(await files.read('folder/zipped', { gzip: true }), 'zipped')
assert.equal(await (await fetch(await sandbox.downloadUrl('folder/zipped'))).text(), 'zipped')
await assert.rejects(files.read('missing'), FileNotFoundError)

const [fork] = await sandbox.fork()
assert.equal(await fork.files.read('folder/zipped'), 'zipped')
await fork.kill()

const sleeper = await commands.run('sleep 1000', { background: true })
const ended = assert.rejects(sleeper.wait(), TimeoutError)
await sandbox.kill()
await ended
assert.equal(await sandbox.isRunning(), false)
console.log('done')
