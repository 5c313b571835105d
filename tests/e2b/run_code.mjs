// Runs cells in the sandbox whose id is the argument.
import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/)
assert.equal(process.env.E2B_SANDBOX_URL, process.env.E2B_API_URL)

const sandbox = await Sandbox.connect(process.argv[2])
const execution = await sandbox.runCode('print("hello"); 6 * 7')
assert.deepEqual([execution.logs.stdout.join(''), execution.text], ['hello\n', '42'])
assert.equal((await sandbox.runCode('1 / 0')).error.name, 'ZeroDivisionError')
assert.equal((await sandbox.listCodeContexts())[0].language, 'python')
console.log('done')
